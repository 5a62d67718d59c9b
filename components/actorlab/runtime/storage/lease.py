"""A lock in S3, which frees itself when its holder dies. It compares no clocks."""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from botocore.exceptions import BotoCoreError, ClientError

from actorlab.core.errors import UserError
from actorlab.runtime.storage.s3 import S3Path, request, status_of
from actorlab.runtime.watchdog import watchdog

RENEWAL_SECONDS, SILENT_SECONDS = 2, 20

log = logging.getLogger(__name__)


class Lease(NamedTuple):
    holder: str
    version: str  # its ETag, which changes at each renewal


@contextmanager
def hold_lease(place: S3Path, refusal: str) -> Iterator[None]:
    """Raises the refusal if another process is renewing it, or later takes it from us."""
    me = uuid.uuid4().hex

    def renew() -> None:
        lease = _read(place)
        if (lease and lease.holder != me) or not _write(place, me, lease):
            raise UserError(refusal)

    left = _read(place)
    if (left and not _has_gone_silent(place, left)) or not _write(place, me, _read(place) and left):
        raise UserError(refusal)
    try:
        with watchdog(renew, RENEWAL_SECONDS):
            yield
    finally:
        with suppress(BotoCoreError, ClientError):  # one that stays only costs the next holder a wait
            if place.ask("get_object")["Body"].read().startswith(me.encode()):
                place.ask("delete_object")


def supports_conditional_writes(existing: S3Path) -> bool:
    """Whether the service refuses to write over this object when it is told to write only a new one."""
    return not _write(existing, "probe-of-conditions", None)


def _has_gone_silent(place: S3Path, lease: Lease) -> bool:
    """Only answers are counted, so an outage is not taken for the holder's death."""
    log.info("Waiting up to %d s to see whether an earlier start is still running.", SILENT_SECONDS)
    for _ in range(SILENT_SECONDS):
        time.sleep(1)
        if (now := _read(place)) != lease:
            return now is None
    return True


@request
def _read(place: S3Path) -> Lease | None:
    try:
        answer = place.ask("get_object")
    except ClientError as error:
        if status_of(error) != 404:
            raise
        return None
    return Lease(answer["Body"].read().decode().split()[0], answer["ETag"])


@request
def _write(place: S3Path, holder: str, over: Lease | None) -> bool:
    condition = {"IfMatch": over.version} if over else {"IfNoneMatch": "*"}
    try:
        place.ask("put_object", Body=f"{holder} {uuid.uuid4().hex}".encode(), **condition)
    except ClientError as error:
        if status_of(error) not in (404, 409, 412):
            raise
        now = _read(place)  # our own write may have arrived, with its answer lost
        return now is not None and now.holder == holder
    return True
