#!/usr/bin/env python3
from actorlab.cli.launch import launch
from actorlab.pipeline.stages.train_detector import train_detector

if __name__ == "__main__":
    launch(train_detector)
