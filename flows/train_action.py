#!/usr/bin/env python3
from actorlab.cli.train_action import train_action
from actorlab.cli.launch import launch

if __name__ == "__main__":
    launch(train_action)
