"""Connecting to MLflow's store, and keeping an SQLite store whole when its folder is moved, copied or mounted.

MLflow records absolute paths, and has no call that changes them.
"""

import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path

from actorlab.core.atomic import atomic_write, scratch_folder
from actorlab.core.errors import UserError
from actorlab.runtime.environment import job_has_working_dir
from actorlab.runtime.layout import find_workspace

DATABASE = "mlflow.db"
MLRUNS, ARTIFACTS = "mlruns", "artifacts"
# Each table and column that holds the folder of a run or a model.
ARTEFACT_COLUMNS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)


def tracking_uri(root: Path) -> str:
    """Return the store's address: by default, that of the file that MLflow's own commands use in the workspace."""
    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else f"sqlite:///{root / DATABASE}"


def database_of(uri: str) -> Path | None:
    """Return the file of a store that is an SQLite database."""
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
    if not mlflow.is_tracking_uri_set() and job_has_working_dir():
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


def relocate(database: Path, home: Path, fetch_missing: bool = True) -> None:
    """Make the paths in `database` lead to `home`/mlruns. An experiment that a user put elsewhere stays there.

    Version 0.1 went on writing to the old place after a move or a copy. `fetch_missing` copies those files here.
    """
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:  # one transaction
        for number, old in connection.execute("SELECT experiment_id, artifact_location FROM experiments").fetchall():
            was = Path(local_file_uri_to_path(old))
            # `mlflow run` uses MLflow's default location, which is named by the experiment's number.
            is_ours = was.name == ARTIFACTS or (was.name == str(number) and find_workspace(home) == home)
            if not (is_ours and was.is_absolute() and was.parent.name == MLRUNS) or was.parent == home / MLRUNS:
                continue
            now = home / MLRUNS / was.name
            for inner in _rewrite_paths(connection, old, now):
                if fetch_missing and (was / inner).is_dir() and not (now / inner).exists():
                    with atomic_write(now / inner) as draft:
                        shutil.copytree(was / inner, draft)
            change = "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?"
            connection.execute(change, (now.as_uri(), number))


def _rewrite_paths(connection: sqlite3.Connection, old: str, now: Path) -> list[str]:
    """Change the paths under the location `old`, and return them relative to it."""
    changed = []
    for table, column in ARTEFACT_COLUMNS:
        for row, uri in connection.execute(f"SELECT rowid, {column} FROM {table}").fetchall():
            if uri and uri.startswith(f"{old}/"):
                changed.append(inner := uri.removeprefix(f"{old}/"))
                connection.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", ((now / inner).as_uri(), row))
    return changed
