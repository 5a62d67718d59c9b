#!/usr/bin/env python3
from actorlab.cli.promote import promote
from actorlab.cli.launch import launch

if __name__ == "__main__":
    launch(promote)
