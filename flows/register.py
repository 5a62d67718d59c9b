#!/usr/bin/env python3
from actorlab.cli.launch import launch
from actorlab.pipeline.stages.register import register

if __name__ == "__main__":
    launch(register)
