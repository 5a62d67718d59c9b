"""Python's garbage collector, in processes that are ours alone."""

import atexit
import gc
import sys


def reduce_gc_overhead() -> None:
    """Our libraries make a million lasting objects. Searching them took a third of a flow's start and exit."""
    gc.set_threshold(5000, 10, 100)  # short-lived cycles still go soon
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would print a page about each object that is left
        gc.freeze()
