"""Atomic writes of files and folders, and temporary folders that are cleaned up even after a process is killed."""

import errno
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

SCRATCH_PREFIX = ".partial-actorlab-"  # git and DVC ignore `.partial-*`
OTHER_HOST_SECONDS = 7 * 24 * 3600


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file or folder at, and move it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent) as scratch:
        draft = scratch / path.name
        yield draft
        while not _try_rename(draft, path):  # another process may be putting its own there
            with suppress(FileNotFoundError):
                path.replace(tempfile.mkdtemp(dir=scratch))  # in one step, so that no reader sees half of it


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary folder in `parent`, or in the system's. If this process is killed, a later one removes it.

    A lock file beside the folder is held for as long as the folder is in use.
    """
    parent = (parent or Path(tempfile.gettempdir())).absolute()
    _remove_abandoned(parent)
    lock = parent / f"{SCRATCH_PREFIX}{uuid.uuid4().hex[:12]}_{socket.gethostname()}.lock"
    with FileLock(lock):
        try:
            lock.with_suffix("").mkdir(0o700)
            yield lock.with_suffix("")
        finally:
            _remove(lock)


def _try_rename(draft: Path, path: Path) -> bool:
    """Rename `draft` to `path`, or return False if a folder that is not empty is in the way."""
    try:
        draft.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


@cache  # once per process, because listing a clip store of many thousand entries is slow
def _remove_abandoned(parent: Path) -> None:
    """Remove the scratch folders in `parent` whose processes have died."""
    for lock in list(parent.glob(f"{SCRATCH_PREFIX}*.lock")):
        with suppress(OSError):  # it is in use, is another user's, or has just been removed
            # Some shared file systems do not show one host's locks to another.
            is_local = lock.stem.endswith(f"_{socket.gethostname()}")
            if is_local or time.time() - lock.stat().st_mtime > OTHER_HOST_SECONDS:
                with FileLock(lock, blocking=False):
                    _remove(lock)


def _remove(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    lock.unlink(missing_ok=True)
