"""Locks that make commands take turns with whatever they read, change and write back."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

LOCKS = Path(".actorlab/locks")
QUIET_SECONDS = 2

log = logging.getLogger(__name__)


@contextmanager
def locked(root: Path, name: str) -> Iterator[None]:
    """Hold the lock `name` of the workspace `root`. The system releases it if this process dies."""
    lock = FileLock(root / LOCKS / f"{name}.lock")
    try:
        held = lock.acquire(QUIET_SECONDS)
    except Timeout:
        log.info("Waiting for another command, which holds %s.", lock.lock_file)
        held = lock.acquire()
    with held:
        yield
