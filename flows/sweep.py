#!/usr/bin/env python3
from actorlab.cli.launch import launch
from actorlab.cli.sweep import sweep

if __name__ == "__main__":
    launch(sweep)
