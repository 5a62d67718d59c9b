"""Tuning of Python's garbage collector, for processes that actorlab owns."""

import atexit
import gc
import os
import sys


def reduce_gc_overhead() -> None:
    """Make full collections rare, and skip the one at exit.

    Our libraries create about a million long-lived objects, and scanning them takes a third of the time that a command
    needs to start and exit.
    """
    gc.set_threshold(5000, 10, 100)  # short-lived cycles are still collected soon
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    gc.freeze()
    if "triton" in sys.modules:  # it would print a page about the objects that are left, after all other output
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
