"""Where a file or folder is kept: on this disk, or in storage that every node can reach."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Self

from actorlab.core.atomic import atomic_write, scratch_folder
from actorlab.core.section import fingerprint

TRANSFERS = 8


class RemotePath(ABC):
    """It is named and listed as a `Path` is. A folder that is uploaded becomes one object, so it is never partial."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    def exists(self) -> bool:
        return self.modified_time() is not None

    @abstractmethod
    def modified_time(self) -> float | None: ...

    @abstractmethod
    def iterdir(self) -> Iterator[Self]: ...

    @abstractmethod
    def files(self) -> Iterator[Self]:
        """All that are under it, at any depth."""

    @abstractmethod
    def read_bytes(self) -> bytes: ...

    @abstractmethod
    def upload(self, source: Path) -> None: ...

    @abstractmethod
    def download(self, destination: Path) -> None: ...

    @abstractmethod
    def remove(self) -> None: ...

    @abstractmethod
    def cached(self) -> AbstractContextManager[Path]: ...

    @classmethod
    @abstractmethod
    def fill_cache(cls, places: Sequence[Self]) -> None:
        """With as many of them as fit, the first ones first."""


StoragePath = Path | RemotePath


def cached_copy(place: StoragePath) -> AbstractContextManager[Path]:
    """Through this node's cache, so only for a place that is named by its content."""
    return nullcontext(place) if isinstance(place, Path) else place.cached()


@contextmanager
def fresh_copy(place: StoragePath) -> Iterator[Path]:
    """For a place that may be written again, or is read only once."""
    if isinstance(place, Path):
        yield place
        return
    with scratch_folder() as scratch:
        place.download(copy := scratch / place.name)
        yield copy


@contextmanager
def staged_write(place: StoragePath) -> Iterator[Path]:
    """Yield a file or folder to make, which appears at `place` whole if nothing goes wrong."""
    if isinstance(place, Path):
        with atomic_write(place) as draft:
            yield draft
        return
    with scratch_folder() as scratch:
        yield (draft := scratch / place.name)
        place.upload(draft)


def remove_tree(place: StoragePath) -> None:
    """A folder, with all that is under it."""
    if isinstance(place, RemotePath):
        place.remove()
    elif place.exists():
        shutil.rmtree(place)


def existing_paths(places: Iterable[StoragePath]) -> set[StoragePath]:
    """Those that exist. Storage is asked for a listing, which is a request for each thousand and not for each one."""
    wanted = set(places)
    folders = {place.parent for place in wanted if isinstance(place, RemotePath)}
    listed = {place for folder in folders for place in folder.iterdir()}
    return {place for place in wanted if (place.exists() if isinstance(place, Path) else place in listed)}


def prefetch_to_cache(places: Iterable[StoragePath]) -> None:
    if remotes := [place for place in dict.fromkeys(places) if isinstance(place, RemotePath)]:
        remotes[0].fill_cache(remotes)


def share_with_nodes(path: Path, kept: StoragePath) -> StoragePath:
    """A file or folder of this machine's, where other nodes can read it. If `kept` is a path, they share this disk."""
    if isinstance(kept, Path):
        return path
    place = kept / checksum(path) / path.name
    if not place.exists():
        place.upload(path)
    return place


def checksum(path: Path) -> str:
    """Of a folder, or of a file: then it is the hash that DVC keeps."""
    if path.is_dir():
        return fingerprint({part.name: checksum(part) for part in path.iterdir()})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest()


def map_in_threads[Item, Result](transfer: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """One transfer spends most of its time waiting."""
    pool = ThreadPoolExecutor(TRANSFERS)
    try:
        return list(pool.map(transfer, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
