"""Talking to an S3 service: whose credentials, how long to try, and what its refusals mean."""

import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from pathlib import Path
from threading import Lock
from typing import Any, Concatenate, Self

import boto3
from boto3.s3.transfer import TransferConfig, create_transfer_manager
from botocore import exceptions
from botocore.config import Config
from botocore.exceptions import ClientError, FlexibleChecksumError
from botocore.session import get_session
from urllib3.exceptions import HTTPError as BrokenStream

from actorlab.core.errors import UserError
from actorlab.core.paths import RemotePath, checksum, map_in_threads
from actorlab.runtime.retry import retry
from actorlab.runtime.storage.cache import AFTER_EVICTION, NodeCache

# The standard mode backs off with jitter from throttling and brief faults. AWS_MAX_ATTEMPTS still counts.
CONFIG = Config(retries={"mode": "standard"}, connect_timeout=10, max_pool_connections=32)
LOST_CONNECTIONS = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, BrokenStream
CREDENTIALS = "Give every node credentials for it, as for the AWS CLI: a role, a profile or the AWS_* variables."
FIXES = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "NoSuchKey": "It has been deleted from the storage. Run the command again, which makes what is missing.",
}


_making_client = Lock()


@dataclass(frozen=True)
class Service:
    """It holds no secret, as it goes to other nodes. What is not set follows boto3's own chain there."""

    endpoint: str | None = None
    profile: str | None = None
    region: str | None = None

    @property
    def client(self) -> Any:
        with _making_client:
            return _client(self, os.getpid())


@cache
def _client(service: Service, _process: int) -> Any:
    """Threads may share a client. A forked process may not, as it would share its sockets."""
    core = get_session()
    # A node's loaders all ask for its role at once, and by default one slow answer means "no credentials".
    core.set_config_variable("metadata_service_num_attempts", 5)
    session = boto3.Session(botocore_session=core, profile_name=service.profile, region_name=service.region)
    return session.client("s3", endpoint_url=service.endpoint, config=CONFIG)


def status_of(error: exceptions.ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


def is_outage(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        return status_of(error) in (408, 429, 500, 502, 503, 504) or error.response["Error"].get("Code") in (
            "RequestTimeout",
            "BadDigest",
        )
    return isinstance(error, LOST_CONNECTIONS)


def explained[Address, **Arguments, Result](
    call: Callable[Concatenate[Address, Arguments], Result],
) -> Callable[Concatenate[Address, Arguments], Result]:
    """For a call whose first argument is an address: S3's errors become messages that name it."""

    @wraps(call)
    def explaining(address: Address, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return call(address, *arguments, **options)
        except (exceptions.BotoCoreError, exceptions.ClientError, BrokenStream) as error:
            raise UserError(f"Cannot use {address}: {str(error).rstrip('.')}. {_fix(error)}".strip()) from None

    return explaining


def request[Address, **Arguments, Result](
    call: Callable[Concatenate[Address, Arguments], Result],
) -> Callable[Concatenate[Address, Arguments], Result]:
    """A call that may be repeated, and so waits out an outage."""
    return explained(retry("S3", is_outage)(call))


def _fix(error: Exception) -> str:
    if is_outage(error):
        return "Check that the service is running, and that AWS_ENDPOINT_URL names it if it is not Amazon's."
    if isinstance(error, exceptions.ClientError):
        return CREDENTIALS if status_of(error) in (401, 403) else FIXES.get(error.response["Error"].get("Code"), "")
    return CREDENTIALS if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError) else ""


# JOINED: A place in S3.

# Larger files go up in parts, which boto3 enlarges to stay within S3's 10,000. Its other client has other errors.
UPLOADS = TransferConfig(
    multipart_threshold=32 << 20, multipart_chunksize=32 << 20, preferred_transfer_client="classic"
)
DOWNLOAD_TRIES = 3


@dataclass(frozen=True)
class S3Path(RemotePath):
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
    def modified_time(self) -> float | None:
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
        map_in_threads(S3Path.unlink, [self, *self.files()])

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

        map_in_threads(fetch, places)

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
