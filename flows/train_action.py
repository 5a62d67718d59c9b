#!/usr/bin/env python3
"""Runs `actorlab train-action`, for `python` and `ray job submit`."""

import sys

from actorlab.cli.main import main

if __name__ == "__main__":
    main(["train-action", *sys.argv[1:]])
