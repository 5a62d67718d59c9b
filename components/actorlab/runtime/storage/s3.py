"""A place in S3."""

import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from boto3.s3.transfer import TransferConfig, create_transfer_manager
from botocore.exceptions import ClientError, FlexibleChecksumError

from actorlab.core.errors import UserError
from actorlab.core.places import Remote, checksum, side_by_side
from actorlab.runtime.storage.cache import AFTER_EVICTION, NodeCache
from actorlab.runtime.storage.service import Service, explained, request, status_of

# Larger files go up in parts, which boto3 enlarges to stay within S3's 10,000. Its other client has other errors.
UPLOADS = TransferConfig(
    multipart_threshold=32 << 20, multipart_chunksize=32 << 20, preferred_transfer_client="classic"
)
DOWNLOAD_TRIES = 3


@dataclass(frozen=True)
class S3Place(Remote):
    bucket: str
    key: str
    service: Service = field(default_factory=Service)
    md5: str | None = None  # of an object that we did not upload; ours carry their own

    @classmethod
    def at(cls, address: str, service: Service | None = None) -> Self:
        bucket, _, key = address.removeprefix("s3://").partition("/")
        return cls(bucket, key.strip("/"), service or Service())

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

    @explained
    def require_access(self) -> None:
        """With no patience: at the first contact, silence is more often a wrong address than an outage."""
        self.service.client.list_objects_v2(Bucket=self.bucket, Prefix=self._prefix, MaxKeys=1)

    @request
    def written_at(self) -> float | None:
        try:
            return self.ask("head_object")["LastModified"].timestamp()
        except ClientError as error:
            if status_of(error) != 404:
                raise
        return None

    def iterdir(self) -> Iterator[Self]:
        for page in self._pages(Delimiter="/"):
            yield from (replace(self, key=one["Key"]) for one in page.get("Contents", ()))
            yield from (replace(self, key=one["Prefix"].rstrip("/")) for one in page.get("CommonPrefixes", ()))

    def files(self) -> Iterator[Self]:
        return (replace(self, key=one["Key"]) for page in self._pages() for one in page.get("Contents", ()))

    @request
    def read_bytes(self) -> bytes:
        return self.ask("get_object")["Body"].read()

    def upload(self, source: Path) -> None:
        if not source.is_dir():
            self._upload_file(source, {"md5": checksum(source)})
            return
        with tempfile.NamedTemporaryFile() as packed:
            with tarfile.open(packed.name, "w", dereference=True) as archive:
                archive.add(source, ".")
            self._upload_file(Path(packed.name), {"md5": checksum(Path(packed.name)), "folder": "tar"})

    def download(self, destination: Path, announce: Callable[[int], None] = lambda size: None) -> None:
        if self._download_file(destination, announce).get("folder"):
            packed = destination.replace(destination.with_name(f"{destination.name}.tar"))
            with tarfile.open(packed) as archive:
                archive.extractall(destination, filter="data")
            packed.unlink()

    def remove(self) -> None:
        side_by_side(S3Place.unlink, [self, *self.files()])

    @request
    def unlink(self) -> None:
        self.ask("delete_object")

    def cached(self) -> AbstractContextManager[Path]:
        return NodeCache.here().holding(str(self), self.name, self.download)

    @classmethod
    def fill_cache(cls, places: Sequence[Self]) -> None:
        room = AFTER_EVICTION * NodeCache.here().room()

        def fetch(place: Self) -> None:
            nonlocal room
            if room > 0:  # any more would push out the first ones
                with place.cached() as copy:
                    size = copy.stat().st_size
                room -= size

        side_by_side(fetch, places)

    def ask(self, operation: str, **options: object) -> Any:
        return getattr(self.service.client, operation)(Bucket=self.bucket, Key=self.key, **options)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    @request
    def _pages(self, **options: str) -> list[dict[str, Any]]:
        paginator = self.service.client.get_paginator("list_objects_v2")
        return list(paginator.paginate(Bucket=self.bucket, Prefix=self._prefix, **options))

    @request
    def _upload_file(self, source: Path, metadata: dict[str, str]) -> None:
        # Unlike `upload_file`, the manager passes S3's errors on as they are. It aborts an upload that fails.
        with create_transfer_manager(self.service.client, UPLOADS) as manager:
            manager.upload(str(source), self.bucket, self.key, {"Metadata": metadata}).result()

    @request
    def _download_file(self, destination: Path, announce: Callable[[int], None]) -> dict[str, str]:
        """In one request, so that the bytes and their checksum belong together. Returns the object's metadata."""
        for _ in range(DOWNLOAD_TRIES):
            answer = self.ask("get_object")
            metadata = {name.lower(): value for name, value in answer["Metadata"].items()}
            try:
                with closing(answer["Body"]) as body:
                    announce(answer["ContentLength"])
                    with destination.open("wb") as file:
                        shutil.copyfileobj(body, file, 1 << 20)
            except FlexibleChecksumError:  # the service's own, which not all of them keep
                continue
            if not (expected := self.md5 or metadata.get("md5")) or checksum(destination) == expected:
                return metadata
        raise UserError(f"{self} does not match its checksum. Delete it, so that it is made or pushed again.")
