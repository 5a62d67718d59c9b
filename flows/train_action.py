#!/usr/bin/env python3
from actorlab.cli.launch import launch
from actorlab.pipeline.stages.train_action import train_action

if __name__ == "__main__":
    launch(train_action)
