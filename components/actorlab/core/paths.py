"""Paths to files and folders that are either on this disk or in storage that every node can reach.

Code that takes a `StoragePath` reads and writes it through the functions here, and so works with both kinds.
"""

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

TRANSFER_THREADS = 8


class RemotePath(ABC):
    """A path in object storage, which is joined and listed as a `Path` is.

    An uploaded folder becomes one object, so no reader ever finds only a part of it.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """The last part of the path."""

    @property
    @abstractmethod
    def parent(self) -> Self:
        """The path without its last part."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    def exists(self) -> bool:
        """Return whether an object has exactly this path. A mere prefix of other objects does not count."""
        return self.modified_time() is not None

    @abstractmethod
    def modified_time(self) -> float | None:
        """Return when the object was written, as a Unix time by the storage's clock, or None if it is missing."""

    @abstractmethod
    def iterdir(self) -> Iterator[Self]:
        """Yield the objects and prefixes directly under this path."""

    @abstractmethod
    def files(self) -> Iterator[Self]:
        """Yield the objects under this path, at any depth."""

    @abstractmethod
    def read_bytes(self) -> bytes:
        """Return the object's content."""

    @abstractmethod
    def upload(self, source: Path) -> None:
        """Store a local file or folder at this path."""

    @abstractmethod
    def download(self, destination: Path) -> None:
        """Copy the stored file or folder to `destination`, and verify its checksum."""

    @abstractmethod
    def remove(self) -> None:
        """Delete this object and all objects under it."""

    @abstractmethod
    def cached(self) -> AbstractContextManager[Path]:
        """Yield a copy in this node's cache, which stays there within the block."""

    @classmethod
    @abstractmethod
    def fill_cache(cls, paths: Sequence[Self]) -> None:
        """Fetch as many of `paths` into this node's cache as fit, in order."""


StoragePath = Path | RemotePath


def cached_copy(path: StoragePath) -> AbstractContextManager[Path]:
    """Yield a local path to read, through this node's cache. The content at `path` must never change."""
    return nullcontext(path) if isinstance(path, Path) else path.cached()


@contextmanager
def fresh_copy(path: StoragePath) -> Iterator[Path]:
    """Yield a local path to read, bypassing the cache. This suits content that may change, or is read only once."""
    if isinstance(path, Path):
        yield path
        return
    with scratch_folder() as scratch:
        path.download(copy := scratch / path.name)
        yield copy


@contextmanager
def staged_write(path: StoragePath) -> Iterator[Path]:
    """Yield a local path at which to make a file or folder. It appears at `path`, whole, if the block succeeds."""
    if isinstance(path, Path):
        with atomic_write(path) as draft:
            yield draft
        return
    with scratch_folder() as scratch:
        yield (draft := scratch / path.name)
        path.upload(draft)


def remove_tree(path: StoragePath) -> None:
    """Delete a folder and everything in it, if it exists."""
    if isinstance(path, RemotePath):
        path.remove()
    elif path.exists():
        shutil.rmtree(path)


def existing_paths(paths: Iterable[StoragePath]) -> set[StoragePath]:
    """Return the paths that exist. Remote folders are listed, which takes one request for each thousand objects."""
    wanted = set(paths)
    folders = {path.parent for path in wanted if isinstance(path, RemotePath)}
    listed = {path for folder in folders for path in folder.iterdir()}
    return {path for path in wanted if (path.exists() if isinstance(path, Path) else path in listed)}


def prefetch_to_cache(paths: Iterable[StoragePath]) -> None:
    """Fetch the remote ones of `paths` into this node's cache, in order, until it is full."""
    if remotes := [path for path in dict.fromkeys(paths) if isinstance(path, RemotePath)]:
        remotes[0].fill_cache(remotes)


def share_with_nodes(source: Path, storage: StoragePath) -> StoragePath:
    """Return a path at which other nodes can read a local file or folder, after uploading it under `storage`.

    If `storage` is local, the nodes share this disk, and nothing is copied.
    """
    if isinstance(storage, Path):
        return source
    shared = storage / checksum(source) / source.name
    if not shared.exists():
        shared.upload(source)
    return shared


def checksum(path: Path) -> str:
    """Return a hash of a file's or a folder's content. For a file it is the MD5, which DVC also uses."""
    if path.is_dir():
        return fingerprint({part.name: checksum(part) for part in path.iterdir()})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest()


def map_in_threads[Item, Result](transfer: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `transfer` to several items at once, since a transfer mostly waits. Return the results in order."""
    pool = ThreadPoolExecutor(TRANSFER_THREADS)
    try:
        return list(pool.map(transfer, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
