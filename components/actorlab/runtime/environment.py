"""Environment variables that say where a command runs and keeps its files. No result depends on them."""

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
    """Return the storage that all nodes share, or None if they share the workspace's disk instead."""
    if not (address := os.environ.get(STORAGE_VARIABLE)):
        return None
    if not address.startswith("s3://"):
        raise UserError(f"{SET_STORAGE_HINT} For a disk that all nodes share, leave it unset.")
    return _accessible_s3_path(address)


def parse_storage_path(address: str) -> StoragePath:
    """Return the path for an `s3://` address, which must be accessible, or for a local path."""
    return _accessible_s3_path(address) if address.startswith("s3://") else Path(address)


def job_has_working_dir() -> bool:
    """Return whether this runs under `ray job submit --working-dir`, in a temporary folder that has no data."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return bool((job.get("runtime_env") or {}).get("working_dir"))


def positive_env_number(variable: str, default: float) -> float:
    """Return the number in an environment variable, or `default` if it is unset. Raise unless it is above 0."""
    try:
        if 0 < (number := float(os.environ.get(variable) or default)) < math.inf:
            return number
    except ValueError:
        pass
    raise UserError(f"{variable} must be a number above 0, not {os.environ[variable]!r}.")


@cache
def _accessible_s3_path(address: str) -> S3Path:
    from actorlab.runtime.storage.s3 import S3Path  # imported late, because s3fs is slow to import

    (path := S3Path.parse(address)).require_access()
    return path
