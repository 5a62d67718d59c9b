"""What the environment says of where things are. No result depends on any of it."""

import json
import math
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from actorlab.core.errors import UserError
from actorlab.core.places import Place

if TYPE_CHECKING:
    from actorlab.runtime.storage.s3 import S3Place

STORAGE = "ACTORLAB_STORAGE"
NAME_STORAGE = f"Set {STORAGE} to an address such as s3://BUCKET/actorlab."


def storage() -> S3Place | None:
    """Where nodes keep what they share. With none, they share the workspace's disk."""
    if not (address := os.environ.get(STORAGE)):
        return None
    if not address.startswith("s3://"):
        raise UserError(f"{NAME_STORAGE} For a disk that all nodes share, leave it unset.")
    return _reached(address)


def place_at(address: str) -> Place:
    return _reached(address) if address.startswith("s3://") else Path(address)


def job_has_own_folder() -> bool:
    """Whether this is `ray job submit --working-dir`, whose folder has no data and does not last."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return bool((job.get("runtime_env") or {}).get("working_dir"))


def number_from(variable: str, default: float) -> float:
    try:
        if 0 < (number := float(os.environ.get(variable) or default)) < math.inf:
            return number
    except ValueError:
        pass
    raise UserError(f"{variable} must be a number above 0, not {os.environ[variable]!r}.")


@cache
def _reached(address: str) -> S3Place:
    from actorlab.runtime.storage.s3 import S3Place  # here, so that a laptop does not wait for boto3

    (place := S3Place.at(address)).require_access()
    return place
