#!/usr/bin/env python3
from actorlab.cli.launch import launch
from actorlab.pipeline.stages.prepare import prepare

if __name__ == "__main__":
    launch(prepare)
