"""A lock in S3 that is freed when its holder dies. It relies on conditional writes, and compares no clocks.

The object holds its holder's id and a random token, so that every renewal changes its ETag.
"""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from actorlab.core.errors import UserError
from actorlab.runtime.storage.s3 import S3Path
from actorlab.runtime.storage.service import explain_errors, http_status, s3_request
from actorlab.runtime.watchdog import watchdog

RENEWAL_SECONDS, EXPIRY_SECONDS = 2, 20

log = logging.getLogger(__name__)


class _Lease(NamedTuple):
    holder: str
    etag: str


@contextmanager
def hold_lease(path: S3Path, refusal: str) -> Iterator[None]:
    """Hold the lease at `path`, and renew it in the background. Call this from the main thread.

    Raises a `UserError` with the message `refusal` if another process is renewing the lease, or later takes it over.
    """
    me = uuid.uuid4().hex

    def renew() -> None:
        lease = _read(path)
        if (lease and lease.holder != me) or not _write(path, me, lease):
            raise UserError(refusal)

    previous = _read(path)
    if (previous and not _expires(path, previous)) or not _write(path, me, _read(path) and previous):
        raise UserError(refusal)
    try:
        with watchdog(renew, RENEWAL_SECONDS):
            yield
    finally:
        with suppress(UserError):  # a lease that stays only costs the next holder a wait
            _release(path, me)


def supports_conditional_writes(existing: S3Path) -> bool:
    """Return whether the service refuses to overwrite an object when it is told to write only a new one."""
    return not _write(existing, "probe-of-conditions", None)


def _expires(path: S3Path, lease: _Lease) -> bool:
    """Wait to see whether nobody renews the lease. Only answers count, so an outage does not look like a death."""
    log.info("Waiting up to %d s to see whether an earlier start of this job is still running.", EXPIRY_SECONDS)
    for _ in range(EXPIRY_SECONDS):
        time.sleep(1)
        if (current := _read(path)) != lease:
            return current is None
    return True


def _read_once(path: S3Path) -> _Lease | None:
    try:
        with path.get_object() as (response, chunks):
            return _Lease(b"".join(chunks).decode().split()[0], response["ETag"])
    except OSError as error:
        if http_status(error) != 404:
            raise
    return None


_read = s3_request(_read_once)


@s3_request
def _write(path: S3Path, holder: str, replaced: _Lease | None) -> bool:
    """Write the lease only if the object is still `replaced`, or is missing if that is None. Return whether it was."""
    condition = {"IfMatch": replaced.etag} if replaced else {"IfNoneMatch": "*"}
    try:
        path.call("put_object", Body=f"{holder} {uuid.uuid4().hex}".encode(), **condition)
    except OSError as error:
        if http_status(error) not in (404, 409, 412):
            raise
        current = _read(path)  # our own write may have arrived, with its answer lost
        return current is not None and current.holder == holder
    return True


@explain_errors
def _release(path: S3Path, holder: str) -> None:
    """Delete the lease if it is still ours. This does not wait for an outage to end."""
    if (lease := _read_once(path)) and lease.holder == holder:
        path.call("delete_object")
