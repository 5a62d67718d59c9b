"""Which MLflow store to talk to."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from actorlab.components.errors import UserError
from actorlab.components.platform.addresses import job_has_own_folder


def tracking_uri(root: Path) -> str:
    """By default, the file that `mlflow run` and `mlflow ui` use when started in the workspace."""
    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else f"sqlite:///{root / 'mlflow.db'}"


@contextmanager
def connected(root: Path) -> Iterator[MlflowClient]:
    """MLflow's address is global, so it is put back afterwards: one process may visit several workspaces."""
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    ours = not mlflow.is_tracking_uri_set()
    if ours and job_has_own_folder():
        raise UserError("A job with --working-dir would lose its runs with its folder. Set MLFLOW_TRACKING_URI.")
    if ours:
        mlflow.set_tracking_uri(tracking_uri(root))
    try:
        yield _local_client(root) if ours else MlflowClient()
    except MlflowException as error:
        raise UserError(f"MLflow says: {error.message}") from error
    finally:
        if ours:
            mlflow.set_tracking_uri(None)  # type: ignore[arg-type]


def _local_client(root: Path) -> MlflowClient:
    """A client makes the database's tables if they are missing, which two cannot do at once."""
    with (root / "mlflow.db.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return MlflowClient()
