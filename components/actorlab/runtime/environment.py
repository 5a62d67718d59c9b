"""What the environment says of where things are. No result depends on any of it."""

import json
import math
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath

if TYPE_CHECKING:
    from actorlab.runtime.storage.s3 import S3Path

STORAGE_VARIABLE = "ACTORLAB_STORAGE"
SET_STORAGE_HINT = f"Set {STORAGE_VARIABLE} to an address such as s3://BUCKET/actorlab."


def shared_storage() -> S3Path | None:
    """Where nodes keep what they share. With none, they share the workspace's disk."""
    if not (address := os.environ.get(STORAGE_VARIABLE)):
        return None
    if not address.startswith("s3://"):
        raise UserError(f"{SET_STORAGE_HINT} For a disk that all nodes share, leave it unset.")
    return _reached(address)


def parse_storage_path(address: str) -> StoragePath:
    return _reached(address) if address.startswith("s3://") else Path(address)


def job_has_working_dir() -> bool:
    """Whether this is `ray job submit --working-dir`, whose folder has no data and does not last."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return bool((job.get("runtime_env") or {}).get("working_dir"))


def positive_env_number(variable: str, default: float) -> float:
    try:
        if 0 < (number := float(os.environ.get(variable) or default)) < math.inf:
            return number
    except ValueError:
        pass
    raise UserError(f"{variable} must be a number above 0, not {os.environ[variable]!r}.")


@cache
def _reached(address: str) -> S3Path:
    from actorlab.runtime.storage.s3 import S3Path  # here, so that a laptop does not wait for boto3

    (place := S3Path.at(address)).require_access()
    return place
