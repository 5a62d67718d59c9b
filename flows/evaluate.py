#!/usr/bin/env python3
from actorlab.cli.evaluate import evaluate
from actorlab.cli.launch import launch

if __name__ == "__main__":
    launch(evaluate)
