"""Which MLflow store to talk to."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.runtime.addresses import job_has_own_folder
from actorlab.runtime.relocating import relocate

DATABASE = "mlflow.db"


def tracking_uri(root: Path) -> str:
    """By default, the file that `mlflow run` and `mlflow ui` use when started in the workspace."""
    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else f"sqlite:///{root / DATABASE}"


def database_of(uri: str) -> Path | None:
    """The file of a store that is an SQLite database."""
    return Path(uri.removeprefix("sqlite:///").partition("?")[0]).resolve() if uri.startswith("sqlite:///") else None


def follow_move(uri: str) -> None:
    """Make sure that an SQLite store exists, and that its paths are those by which this process reaches it."""
    if database := database_of(uri):
        with FileLock(f"{database}.lock"):  # a client makes the missing tables, which two cannot do at once
            MlflowClient(uri)
            relocate(database, database.parent)


@contextmanager
def connected(root: Path) -> Iterator[MlflowClient]:
    """Make the store of the workspace `root` MLflow's current one."""
    if not mlflow.is_tracking_uri_set() and job_has_own_folder():
        raise UserError("A job with --working-dir would lose its runs with its folder. Set MLFLOW_TRACKING_URI.")
    with _using(uri := tracking_uri(root)):
        follow_move(uri)
        yield MlflowClient()


@contextmanager
def connected_to_read(root: Path) -> Iterator[MlflowClient]:
    """As `connected`, but a database that is mounted read-only will do: its paths are changed in a temporary copy."""
    database = database_of(tracking_uri(root))
    if database and database.exists() and not all(os.access(path, os.W_OK) for path in (database, database.parent)):
        with scratch_folder() as scratch, _using(f"sqlite:///{scratch / DATABASE}"):
            relocate(shutil.copyfile(database, scratch / DATABASE), database.parent, fetch_missing=False)
            yield MlflowClient()
    else:
        with connected(root) as client:
            yield client


@contextmanager
def _using(uri: str) -> Iterator[None]:
    """MLflow's address is global, so it is put back afterwards: one process may visit several workspaces."""
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    before = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    if uri != before:
        mlflow.set_tracking_uri(uri)
    try:
        yield
    except MlflowException as error:
        raise UserError(f"MLflow says: {error.message}") from error
    finally:
        if uri != before:
            mlflow.set_tracking_uri(before)  # type: ignore[arg-type]
