#!/usr/bin/env python3
from actorlab.cli.launch import launch
from actorlab.pipeline.stages.propose import propose

if __name__ == "__main__":
    launch(propose)
