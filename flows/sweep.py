#!/usr/bin/env python3
from actorlab.cli.sweep import sweep
from actorlab.cli.launch import launch

if __name__ == "__main__":
    launch(sweep)
