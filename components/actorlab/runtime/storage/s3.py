"""Files and folders in S3, read and written through s3fs.

A file is one object, with its MD5 in the metadata under `md5`. An uploaded folder is one tar archive, whose metadata
also has `folder`.
"""

import hashlib
import math
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from aiobotocore.response import StreamingBody
from botocore.exceptions import FlexibleChecksumError
from fsspec.asyn import sync

from actorlab.core.errors import UserError
from actorlab.core.paths import RemotePath, checksum, map_in_threads
from actorlab.runtime.storage.cache import FULLNESS_AFTER_EVICTION, NodeCache
from actorlab.runtime.storage.service import S3Service, explain_errors, http_status, s3_request

# A file of two parts or more is uploaded in parts. s3fs holds those that it sends at once in memory.
PART_BYTES, PARTS_AT_ONCE, MAX_PARTS = 16 << 20, 8, 10_000
READ_BYTES = 4 << 20
DOWNLOAD_ATTEMPTS = 3


@dataclass(frozen=True)
class S3Path(RemotePath):
    """An object in S3, or a prefix of objects. It holds no connection, so it can be sent to other processes."""

    bucket: str
    key: str
    service: S3Service = field(default_factory=S3Service)
    md5: str | None = None  # the expected checksum of an object that has none in its metadata

    @classmethod
    def parse(cls, address: str, service: S3Service | None = None) -> Self:
        """Return the path for an address such as `s3://bucket/key`."""
        bucket, _, key = address.removeprefix("s3://").partition("/")
        return cls(bucket, key.strip("/"), service or S3Service())

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, key=self.key.rpartition("/")[0])

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=self._prefix + name)

    @explain_errors
    def require_access(self) -> None:
        """Raise a `UserError` unless this prefix can be listed.

        It does not wait for an outage to end: at the first contact, silence more often means a wrong address.
        """
        self.service.fs.call_s3("list_objects_v2", Bucket=self.bucket, Prefix=self._prefix, MaxKeys=1)

    @s3_request
    def modified_time(self) -> float | None:
        try:  # s3fs's `info` would follow a miss with a listing, and accept a prefix
            return self.call("head_object")["LastModified"].timestamp()
        except OSError as error:
            if http_status(error) != 404:
                raise
        return None

    def iterdir(self) -> Iterator[Self]:
        return self._list(recursive=False)

    def files(self) -> Iterator[Self]:
        return self._list(recursive=True)

    @s3_request
    def read_bytes(self) -> bytes:
        with self.get_object() as (_, chunks):
            return b"".join(chunks)

    def upload(self, source: Path) -> None:
        if not source.is_dir():
            self._upload_file(source, {"md5": checksum(source)})
            return
        with tempfile.NamedTemporaryFile() as packed:
            with tarfile.open(packed.name, "w", dereference=True) as archive:
                archive.add(source, ".")
            self._upload_file(Path(packed.name), {"md5": checksum(Path(packed.name)), "folder": "tar"})

    def download(self, destination: Path) -> None:
        self._download(destination, reserve=lambda size: None)

    def remove(self) -> None:
        # s3fs's recursive `rm` reads names as glob patterns, and ignores the objects that it fails to delete.
        map_in_threads(S3Path.unlink, [self, *self.files()])

    @s3_request
    def unlink(self) -> None:
        """Delete this object, if it exists."""
        self.service.fs.rm_file(str(self))

    def cached(self) -> AbstractContextManager[Path]:
        return NodeCache.from_environment().pinned_copy(str(self), self.name, self._download)

    @classmethod
    def fill_cache(cls, paths: Sequence[Self]) -> None:
        room = FULLNESS_AFTER_EVICTION * NodeCache.from_environment().capacity()

        def fetch(path: Self) -> None:
            nonlocal room
            if room > 0:  # any more would evict the first ones
                with path.cached() as copy:
                    size = copy.stat().st_size
                room -= size

        map_in_threads(fetch, paths)

    def call(self, operation: str, **options: object) -> Any:
        """Send one request of the S3 API for this object. The caller handles outages and errors."""
        return self.service.fs.call_s3(operation, Bucket=self.bucket, Key=self.key, **options)

    @contextmanager
    def get_object(self) -> Iterator[tuple[dict[str, Any], Iterator[bytes]]]:
        """Yield the response to one GET and the chunks of its body. The caller handles outages and errors.

        s3fs's own reads give no metadata or ETag, and those of a second request may belong to a newer object.
        """
        response, loop = self.call("get_object"), self.service.fs.loop

        def chunks() -> Iterator[bytes]:
            while batch := sync(loop, _read_chunks, response["Body"]):
                yield from batch

        try:
            yield response, chunks()
        finally:
            loop.call_soon_threadsafe(response["Body"].close)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    @s3_request
    def _list(self, recursive: bool) -> Iterator[Self]:
        fs = self.service.fs
        try:
            names = fs.find(str(self)) if recursive else fs.ls(str(self))
        except FileNotFoundError as error:
            if http_status(error):  # it is the bucket that is missing
                raise
            names = []
        keys = (name.partition("/")[2] for name in names)
        return (replace(self, key=key) for key in keys if key != self.key)  # s3fs lists an object as its own child

    @s3_request
    def _upload_file(self, source: Path, metadata: dict[str, str]) -> None:
        part_bytes = max(PART_BYTES, math.ceil(source.stat().st_size / MAX_PARTS))
        self.service.fs.put_file(
            str(source), str(self), chunksize=part_bytes, max_concurrency=PARTS_AT_ONCE, Metadata=metadata
        )

    def _download(self, destination: Path, reserve: Callable[[int], None]) -> str | None:
        """Return the checksum of a file, or None for a folder."""
        md5, is_folder = self._download_object(destination, reserve)
        if not is_folder:
            return md5
        packed = destination.replace(destination.with_name(f"{destination.name}.tar"))
        with tarfile.open(packed) as archive:
            archive.extractall(destination, filter="data")
        packed.unlink()
        return None

    @s3_request
    def _download_object(self, destination: Path, reserve: Callable[[int], None]) -> tuple[str, bool]:
        """Return the object's MD5, and whether it is a folder's archive."""
        for _ in range(DOWNLOAD_ATTEMPTS):
            digest = hashlib.md5()
            try:
                with self.get_object() as (response, chunks):
                    reserve(response["ContentLength"])
                    with destination.open("wb") as file:
                        for chunk in chunks:
                            digest.update(chunk)
                            file.write(chunk)
            except FlexibleChecksumError:  # the service's own checksum, which not all services keep
                continue
            metadata = {name.lower(): value for name, value in response["Metadata"].items()}
            if (self.md5 or metadata.get("md5")) in (None, digest.hexdigest()):
                return digest.hexdigest(), "folder" in metadata
        raise UserError(f"{self} does not match its checksum. Delete it, so that it is made or pushed again.")


async def _read_chunks(body: StreamingBody) -> list[bytes]:
    """Read several chunks at a time, because each call into s3fs's event loop costs two thread switches."""
    chunks, size = [], 0
    while size < READ_BYTES and (chunk := await body.read(READ_BYTES)):
        chunks.append(chunk)
        size += len(chunk)
    return chunks
