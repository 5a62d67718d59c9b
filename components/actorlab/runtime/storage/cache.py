"""One node's copies of what is in storage. All of its processes share them, through file locks."""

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

from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.paths import checksum
from actorlab.core.section import fingerprint
from actorlab.runtime.environment import positive_env_number

RECHECK_SECONDS = 24 * 3600  # a file that the disk itself spoils shows no other sign of change
LEFT_FREE, MOST_LEFT_FREE = 0.05, 2e9  # of the disk, and in bytes
AFTER_EVICTION = 0.9  # of the bound, so that the next files need no search for the oldest
# In each slot. A reader holds PIN, which keeps the slot from eviction; its time is that of the last use.
PIN, FILLING, SIZE, RECEIPT, CONTENT = "pin", "filling", "size", "receipt.json", "content"

# Writes a file or folder, after telling its second argument how many bytes that takes.
Fetch = Callable[[Path, Callable[[int], None]], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeCache:
    folder: Path
    limit: float  # in bytes; only files that are being read can take it past this

    @classmethod
    def here(cls) -> NodeCache:
        folder = Path(os.environ.get("ACTORLAB_CACHE") or "~/.cache/actorlab").expanduser()
        return cls(folder / "copies-v1", 1e9 * positive_env_number("ACTORLAB_CACHE_GB", 200))

    @contextmanager
    def holding(self, address: str, name: str, fetch: Fetch) -> Iterator[Path]:
        """A sound copy called `name`, which stays while it is held."""
        slot = self.folder / fingerprint(address)
        with ExitStack() as pins:
            for is_last_try in (False, True):
                try:
                    pins.enter_context(_pinned(slot))
                    self._make_sound(slot, slot / CONTENT / name, fetch)
                    break
                except OSError as error:
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    if is_last_try:
                        raise UserError(
                            f"The disk of {self.folder.parent} is full, even with that cache emptied. "
                            "Free some of it, or name a folder on another disk in ACTORLAB_CACHE."
                        ) from error
                    self._evict(down_to=0)
            yield slot / CONTENT / name

    def room(self) -> float:
        """The most that it can hold: its limit, or less if the disk has less."""
        self.folder.mkdir(parents=True, exist_ok=True)
        disk = shutil.disk_usage(self.folder)
        spare = disk.free - min(LEFT_FREE * disk.total, MOST_LEFT_FREE)
        return min(self.limit, _number_in(self.folder / SIZE) + spare)

    def _make_sound(self, slot: Path, content: Path, fetch: Fetch) -> None:
        if _is_vouched_for(slot, content):
            return
        with _locked(slot / FILLING, fcntl.LOCK_EX):
            if _is_vouched_for(slot, content):
                return
            expected = _receipt(slot).get("checksum")
            if not (expected and content.exists() and checksum(content) == expected):
                if expected:
                    log.warning("The cached copy of %s is damaged, so it is fetched again.", content.name)
                (slot / RECEIPT).unlink(missing_ok=True)
                shutil.rmtree(content.parent, ignore_errors=True)  # with what a killed process has left
                with atomic_write(content) as draft:
                    fetch(draft, lambda size: self._reserve(slot, size))
                    expected = checksum(draft)
            with atomic_write(slot / RECEIPT) as draft:
                draft.write_text(json.dumps({"checksum": expected, "signs": _signs(content), "at": time.time()}))

    def _reserve(self, slot: Path, size: int) -> None:
        if size > self.limit:
            raise UserError(f"A file of {size / 1e9:.3g} GB cannot fit in the cache. Raise ACTORLAB_CACHE_GB.")
        with _locked(self.folder / FILLING, fcntl.LOCK_EX):
            used, room = _number_in(self.folder / SIZE), self.room()
            if used + size > room:
                used = self._evict(down_to=AFTER_EVICTION * room - size)
            (self.folder / SIZE).write_text(str(used + size))
            (slot / SIZE).write_text(str(size))

    def _evict(self, down_to: float) -> int:
        """Those unused for longest go first. Returns the bytes that are left."""
        slots = []
        for pin in self.folder.glob(f"*/{PIN}"):
            with suppress(FileNotFoundError):
                slots.append((pin.stat().st_mtime, pin.parent, _number_in(pin.parent / SIZE)))
        used = sum(size for *_, size in slots)
        for _, slot, size in sorted(slots):
            if used <= down_to:
                break
            with suppress(BlockingIOError, FileNotFoundError), _locked(slot / PIN, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(slot / CONTENT, ignore_errors=True)
                for name in (RECEIPT, SIZE, FILLING, PIN):  # with the last of these gone, a reader may come
                    (slot / name).unlink(missing_ok=True)
                with suppress(OSError):
                    slot.rmdir()
                used -= size
        return used


@contextmanager
def _locked(path: Path, how: int) -> Iterator[int]:
    with path.open("a+b") as file:
        fcntl.flock(file, how)
        try:
            if not os.fstat(file.fileno()).st_nlink:
                raise FileNotFoundError(f"{path} was evicted while we waited for it")
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough where a process has been forked meanwhile


@contextmanager
def _pinned(slot: Path) -> Iterator[None]:
    with ExitStack() as pin:
        while True:
            slot.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                slot.mkdir()
            with suppress(FileNotFoundError):  # it was being evicted
                os.utime(pin.enter_context(_locked(slot / PIN, fcntl.LOCK_SH)))
                break
        yield


def _is_vouched_for(slot: Path, content: Path) -> bool:
    receipt = _receipt(slot)
    is_recent = abs(time.time() - receipt.get("at", 0)) < RECHECK_SECONDS
    return is_recent and content.exists() and receipt["signs"] == _signs(content)


def _signs(content: Path) -> list[list[int]]:
    """No program can write to a file and put its ctime back."""
    parts = [content, *(sorted(content.rglob("*")) if content.is_dir() else ())]
    return [[status.st_size, status.st_ctime_ns] for status in map(Path.stat, parts)]


def _receipt(slot: Path) -> dict:
    try:
        return json.loads((slot / RECEIPT).read_bytes())
    except FileNotFoundError, ValueError:
        return {}


def _number_in(path: Path) -> int:
    try:
        return int(path.read_bytes())
    except FileNotFoundError, ValueError:
        return 0
