"""Checks of the storage, the data and MLflow."""

import os
import re
import uuid
from unittest.mock import patch

import requests
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from sqlalchemy.exc import SQLAlchemyError

from actorlab.core.errors import UserError
from actorlab.core.places import as_it_is_now, remove, writing
from actorlab.runtime.addresses import storage
from actorlab.runtime.mlflow_store import connected, tracking_uri
from actorlab.runtime.storage.dvc_remote import NO_REMOTE, DvcRemote
from actorlab.runtime.storage.lease import honours_conditions
from actorlab.runtime.tracking import experiment_name
from actorlab.runtime.workspace import Workspace

IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
KEYS = re.compile(r"^\s*(secret_access_key|session_token|sse_customer_key|password)\s*=", re.MULTILINE)


def check_storage() -> str:
    if (shared := storage()) is None:
        return "the workspace's own disk, as ACTORLAB_STORAGE is not set."
    probe = shared / "scratch" / uuid.uuid4().hex
    with writing(probe) as draft:
        draft.write_text("probe")
    try:
        with as_it_is_now(probe):
            locks = honours_conditions(probe)
    finally:
        remove(probe)
    if not locks:
        raise UserError(f"{shared} ignores If-None-Match, so two copies of a job could start at once. Upgrade it.")
    return f"{shared} lists, writes, reads and deletes."


def check_data(workspace: Workspace) -> str:
    if key := KEYS.search((workspace.root / ".dvc/config").read_text()):
        raise UserError(
            f".dvc/config holds a {key[1]}, and goes into git and every job. Remove it with "
            f"`dvc remote modify --unset NAME {key[1]}`, change that secret, and use AWS's variables or a profile."
        )
    version = workspace.data_version
    if workspace.storage is None:
        return f"{len(version.files):,} files."
    if (remote := DvcRemote.of(workspace.root)) is None:
        raise UserError(NO_REMOTE)
    remote.place.require_access()
    if not remote.file(version.hash).exists():
        raise UserError(f"This version of data/ is not in {remote.place}. Run `dvc add data` and `dvc push`.")
    return f"{len(version.files):,} files, pushed to {remote.place}."


def check_mlflow(workspace: Workspace) -> str:
    try:
        with patch.dict(os.environ, IMPATIENT), connected(workspace.root) as client:
            if experiment := client.get_experiment_by_name(experiment_name()):
                get_artifact_repository(experiment.artifact_location).list_artifacts()
            client.search_registered_models(max_results=1)
    except (UserError, requests.RequestException, SQLAlchemyError, OSError) as error:
        raise UserError(
            f"{error}\nCheck that MLFLOW_TRACKING_URI names a running server, and that it can reach its artefacts."
        ) from None
    return f"{tracking_uri(workspace.root)} answers."
