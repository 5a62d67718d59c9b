#!/usr/bin/env python3
from actorlab.cli.launch import launch
from actorlab.pipeline.stages.bank import bank

if __name__ == "__main__":
    launch(bank)
