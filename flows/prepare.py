#!/usr/bin/env python3
from actorlab.cli.prepare import prepare
from actorlab.cli.launch import launch

if __name__ == "__main__":
    launch(prepare)
