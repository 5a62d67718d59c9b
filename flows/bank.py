#!/usr/bin/env python3
from actorlab.cli.bank import bank
from actorlab.cli.launch import launch

if __name__ == "__main__":
    launch(bank)
