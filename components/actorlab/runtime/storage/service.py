"""Talking to an S3 service: whose credentials, how long to try, and what its refusals mean."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from threading import Lock
from typing import Any, Concatenate

import boto3
from botocore import exceptions
from botocore.config import Config
from botocore.session import get_session
from urllib3.exceptions import HTTPError as BrokenStream

from actorlab.core.errors import UserError
from actorlab.runtime.patience import Patience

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
    return explained(Patience("S3", is_outage)(call))


def _fix(error: Exception) -> str:
    if is_outage(error):
        return "Check that the service is running, and that AWS_ENDPOINT_URL names it if it is not Amazon's."
    if isinstance(error, exceptions.ClientError):
        return CREDENTIALS if status_of(error) in (401, 403) else FIXES.get(error.response["Error"].get("Code"), "")
    return CREDENTIALS if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError) else ""
