#!/usr/bin/env python3
"""Runs `actorlab sweep`, for `python` and `ray job submit`."""

import sys

from actorlab.cli.main import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
