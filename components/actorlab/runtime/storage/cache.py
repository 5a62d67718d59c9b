"""Each node's disk cache of objects in storage. All of the node's processes share it, through file locks.

Each object has an entry: a folder, named by a hash of its address, that holds the copy and the files named below.
"""

import errno
import fcntl
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.paths import checksum
from actorlab.core.section import fingerprint
from actorlab.runtime.environment import positive_env_number

RECHECK_SECONDS = 24 * 3600  # a file that the disk itself corrupts shows no other sign of change
KEPT_FREE_FRACTION, MAX_KEPT_FREE_BYTES = 0.05, 2e9  # of the disk
FULLNESS_AFTER_EVICTION = 0.9  # so that the next few files need no search for the oldest entry
LOCK_POLL_SECONDS = 0.005

CONTENT = "content"  # the folder that holds the copy
PIN = "pin"  # readers hold a shared lock on it, which prevents eviction; its modification time is the last use
RECORD = "receipt.json"  # the copy's checksum, and its signature and the time when that was last verified
# The cache's own folder has these two as well, for the total size.
WRITE_LOCK = "filling"
SIZE = "size"

# Writes a file or folder, after passing its size in bytes to the second argument. Returns its checksum, if known.
type Fetch = Callable[[Path, Callable[[int], None]], str | None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeCache:
    """A cache of bounded size that verifies its copies, and evicts the least recently used ones."""

    folder: Path
    limit: float  # in bytes; only files that are being read can take it past this

    @classmethod
    def from_environment(cls) -> NodeCache:
        """Return the cache that `ACTORLAB_CACHE` and `ACTORLAB_CACHE_GB` describe."""
        folder = Path(os.environ.get("ACTORLAB_CACHE") or "~/.cache/actorlab").expanduser()
        return cls(folder / "copies-v1", 1e9 * positive_env_number("ACTORLAB_CACHE_GB", 200))

    @contextmanager
    def pinned_copy(self, address: str, name: str, fetch: Fetch) -> Iterator[Path]:
        """Yield a verified copy of `address` called `name`, fetched if need be. It is not evicted within the block."""
        entry = self.folder / fingerprint(address)
        with ExitStack() as pins:
            for is_last_attempt in (False, True):
                try:
                    pins.enter_context(_pinned(entry))
                    self._verify_or_fetch(entry, entry / CONTENT / name, fetch)
                    break
                except OSError as error:
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    if is_last_attempt:
                        raise UserError(
                            f"The disk of {self.folder.parent} is full, even with that cache emptied. "
                            "Free some space, or set ACTORLAB_CACHE to a folder on another disk."
                        ) from error
                    self._evict(down_to=0)
            yield entry / CONTENT / name

    def capacity(self) -> float:
        """Return the most bytes that the cache can hold: its limit, or less if the disk has less."""
        self.folder.mkdir(parents=True, exist_ok=True)
        disk = shutil.disk_usage(self.folder)
        spare = disk.free - min(KEPT_FREE_FRACTION * disk.total, MAX_KEPT_FREE_BYTES)
        return min(self.limit, _read_size(self.folder) + spare)

    def _verify_or_fetch(self, entry: Path, content: Path, fetch: Fetch) -> None:
        if _is_verified(entry, content):
            return
        with _write_lock(entry):
            if _is_verified(entry, content):
                return
            expected = _read_record(entry).get("checksum")
            if not (expected and content.exists() and checksum(content) == expected):
                if expected:
                    log.warning("The cached copy of %s is damaged, so it is fetched again.", content.name)
                (entry / RECORD).unlink(missing_ok=True)
                shutil.rmtree(content.parent, ignore_errors=True)  # with whatever a killed process has left
                with atomic_write(content) as draft:
                    expected = fetch(draft, lambda size: self._reserve(entry, size)) or checksum(draft)
            with atomic_write(entry / RECORD) as draft:
                draft.write_text(json.dumps({"checksum": expected, "signs": _signature(content), "at": time.time()}))

    def _reserve(self, entry: Path, size: int) -> None:
        if size > self.limit:
            raise UserError(f"A file of {size / 1e9:.3g} GB cannot fit in the cache. Raise ACTORLAB_CACHE_GB.")
        with _write_lock(self.folder):
            used, capacity = _read_size(self.folder), self.capacity()
            if used + size > capacity:
                used = self._evict(down_to=FULLNESS_AFTER_EVICTION * capacity - size)
            (self.folder / SIZE).write_text(str(used + size))
            (entry / SIZE).write_text(str(size))

    def _evict(self, down_to: float) -> int:
        """Remove the least recently used entries that are not pinned. Return the number of bytes that remain."""
        entries = []
        for pin in self.folder.glob(f"*/{PIN}"):
            with suppress(FileNotFoundError):
                entries.append((pin.stat().st_mtime, pin.parent, _read_size(pin.parent)))
        used = sum(size for *_, size in entries)
        for _, entry, size in sorted(entries):
            if used <= down_to:
                break
            with suppress(BlockingIOError, FileNotFoundError), _lock_pin(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(entry / CONTENT, ignore_errors=True)
                for name in (RECORD, SIZE, WRITE_LOCK, PIN):  # the pin is last, since a reader may come once it is gone
                    (entry / name).unlink(missing_ok=True)
                with suppress(OSError):
                    entry.rmdir()
                used -= size
        return used


def _write_lock(folder: Path) -> FileLock:
    return FileLock(folder / WRITE_LOCK, poll_interval=LOCK_POLL_SECONDS)


@contextmanager
def _pinned(entry: Path) -> Iterator[None]:
    """Create the entry if it is missing, mark it as used, and keep it from being evicted."""
    with ExitStack() as pin:
        while True:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                entry.mkdir()
            with suppress(FileNotFoundError):  # it was being evicted
                os.utime(pin.enter_context(_lock_pin(entry, fcntl.LOCK_SH)))
                break
        yield


@contextmanager
def _lock_pin(entry: Path, operation: int) -> Iterator[int]:
    """Yield the locked pin's descriptor. Every clip takes a pin, and filelock's shared lock is a whole database."""
    with (entry / PIN).open("a+b") as file:
        fcntl.flock(file, operation)
        try:
            if not os.fstat(file.fileno()).st_nlink:
                raise FileNotFoundError(f"{entry} was evicted while we waited for it.")
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the process has forked meanwhile


def _is_verified(entry: Path, content: Path) -> bool:
    """Return whether the copy matched its checksum recently, and has not been written to since."""
    record = _read_record(entry)
    is_recent = abs(time.time() - record.get("at", 0)) < RECHECK_SECONDS
    return is_recent and content.exists() and record["signs"] == _signature(content)


def _signature(content: Path) -> list[list[int]]:
    """Return the size and ctime of each part. No program can write to a file and put its ctime back."""
    parts = [content, *(sorted(content.rglob("*")) if content.is_dir() else ())]
    return [[status.st_size, status.st_ctime_ns] for status in map(Path.stat, parts)]


def _read_record(entry: Path) -> dict:
    try:
        return json.loads((entry / RECORD).read_bytes())
    except FileNotFoundError, ValueError:
        return {}


def _read_size(folder: Path) -> int:
    try:
        return int((folder / SIZE).read_bytes())
    except FileNotFoundError, ValueError:
        return 0
