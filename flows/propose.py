#!/usr/bin/env python3
from actorlab.cli.propose import propose
from actorlab.cli.launch import launch

if __name__ == "__main__":
    launch(propose)
