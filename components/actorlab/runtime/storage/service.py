"""The connection to an S3 service: its s3fs file system, its retries, and messages for its errors."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from threading import Lock
from typing import Concatenate

from aiobotocore.session import AioSession
from aiohttp import ClientPayloadError
from botocore import exceptions
from botocore.handlers import add_expect_header
from botocore.parsers import ResponseParserError
from s3fs import S3FileSystem

from actorlab.core.errors import UserError
from actorlab.runtime.retry import retry

CONNECT_SECONDS, SILENCE_SECONDS = 10, 60
MAX_CONNECTIONS = 128  # more than all transfers use, so that a lease's renewal never waits behind them
CONNECTION_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    ClientPayloadError,
    ResponseParserError,  # a proxy or an overloaded service may answer with something other than XML
)
S3_ERRORS = (exceptions.BotoCoreError, exceptions.ClientError, *CONNECTION_ERRORS)
TRANSIENT_STATUSES, TRANSIENT_CODES = (408, 429, 500, 502, 503, 504), ("RequestTimeout", "BadDigest")
CREDENTIALS_FIX = "Give every node credentials for it, as for the AWS CLI: a role, a profile or the AWS_* variables."
FIXES = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "NoSuchKey": "It has been deleted from the storage. Run the command again, which makes what is missing.",
}

_creation_lock = Lock()


@dataclass(frozen=True)
class S3Service:
    """Which S3 service to use. It holds no secret, because it is sent to other nodes.

    Credentials, and whatever is not set here, come from the usual AWS sources on each node.
    """

    endpoint: str | None = None
    profile: str | None = None
    region: str | None = None

    @property
    def fs(self) -> S3FileSystem:
        """This process's file system for the service, which its threads share."""
        with _creation_lock:
            return _file_system(self, os.getpid())


@cache
def _file_system(service: S3Service, _pid: int) -> S3FileSystem:
    """A forked process needs its own. It also keeps its parent's here, since collecting it would close its sockets."""
    session = AioSession(profile=service.profile)
    # A node's loaders all ask for its role at once, and by default one slow answer means "no credentials".
    session.set_config_variable("metadata_service_num_attempts", 5)
    # aiohttp would wait for "100 Continue" before each upload, with no timeout.
    session.unregister("before-call.s3", add_expect_header)
    fs = S3FileSystem(
        session=session,
        endpoint_url=service.endpoint,
        client_kwargs={"region_name": service.region},
        config_kwargs={
            "retries": {"mode": "standard"},  # backs off with jitter from throttling, and respects AWS_MAX_ATTEMPTS
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": SILENCE_SECONDS,
            "max_pool_connections": MAX_CONNECTIONS,
            "connector_args": {"socket_factory": _socket_with_write_timeout},
        },
        use_listings_cache=False,  # other nodes write to the same folders
        skip_instance_cache=True,
    )
    fs.retries = 1  # its five attempts would multiply botocore's, and hide an outage for a quarter of an hour
    return fs


def _socket_with_write_timeout(address_info: tuple) -> socket.socket:
    """aiohttp times only reads, so an upload would wait for ever for a service that has stopped taking data."""
    connection = socket.socket(*address_info[:3])
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # only Linux has it
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS)
    return connection


def s3_request[Address, **Arguments, Result](
    call: Callable[Concatenate[Address, Arguments], Result],
) -> Callable[Concatenate[Address, Arguments], Result]:
    """Decorate a call that is safe to repeat, so that it is retried during an outage and its errors are explained."""
    return explain_errors(retry("S3", _is_outage)(call))


def explain_errors[Address, **Arguments, Result](
    call: Callable[Concatenate[Address, Arguments], Result],
) -> Callable[Concatenate[Address, Arguments], Result]:
    """Decorate a call whose first argument is an address, so that an S3 error becomes a `UserError` that names it."""

    @wraps(call)
    def explained(address: Address, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return call(address, *arguments, **options)
        except Exception as error:
            if (cause := _s3_cause(error)) is None:
                raise
            raise UserError(f"Cannot use {address}: {str(cause).rstrip('.')}. {_fix(cause)}".strip()) from None

    return explained


def http_status(error: BaseException) -> int | None:
    """Return the status with which S3 refused a request, or None if the error has another cause."""
    cause = _s3_cause(error)
    return cause.response["ResponseMetadata"]["HTTPStatusCode"] if isinstance(cause, exceptions.ClientError) else None


def _s3_cause(error: BaseException | None) -> BaseException | None:
    """s3fs wraps the service's errors in `OSError`. Only their cause tells them from errors of the local disk."""
    while isinstance(error, OSError) and not isinstance(error, S3_ERRORS):
        error = error.__cause__
    return error if isinstance(error, S3_ERRORS) else None


def _is_outage(error: BaseException) -> bool:
    cause = _s3_cause(error)
    if isinstance(cause, exceptions.ClientError):
        return http_status(cause) in TRANSIENT_STATUSES or cause.response["Error"].get("Code") in TRANSIENT_CODES
    return isinstance(cause, CONNECTION_ERRORS)


def _fix(cause: BaseException) -> str:
    if _is_outage(cause):
        return "Check that the service is running, and that AWS_ENDPOINT_URL names it if it is not Amazon's."
    lacks_credentials = isinstance(cause, exceptions.NoCredentialsError | exceptions.PartialCredentialsError)
    if lacks_credentials or http_status(cause) in (401, 403):
        return CREDENTIALS_FIX
    return FIXES.get(cause.response["Error"].get("Code"), "") if isinstance(cause, exceptions.ClientError) else ""
