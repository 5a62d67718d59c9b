#!/usr/bin/env python3
"""Runs `actorlab train-detector`, for `python` and `ray job submit`."""

import sys

from actorlab.cli.main import main

if __name__ == "__main__":
    main(["train-detector", *sys.argv[1:]])
