#!/usr/bin/env python3
from actorlab.cli.launch import launch
from actorlab.pipeline.stages.evaluate import evaluate

if __name__ == "__main__":
    launch(evaluate)
