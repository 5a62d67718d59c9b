#!/usr/bin/env python3
from actorlab.cli.launch import launch
from actorlab.cli.promote import promote

if __name__ == "__main__":
    launch(promote)
