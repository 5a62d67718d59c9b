#!/usr/bin/env python3
from actorlab.cli.train_detector import train_detector
from actorlab.cli.launch import launch

if __name__ == "__main__":
    launch(train_detector)
