#!/usr/bin/env python3
from actorlab.cli.register import register
from actorlab.cli.launch import launch

if __name__ == "__main__":
    launch(register)
