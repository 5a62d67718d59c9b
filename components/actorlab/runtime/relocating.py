"""Pointing MLflow's SQLite database at the artefacts beside it, after their folder was moved, copied or mounted.

MLflow records absolute paths, and has no call that changes them.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from mlflow.utils.file_utils import local_file_uri_to_path

from actorlab.core.atomic import replacing
from actorlab.runtime.versioning import find_workspace

MLRUNS, ARTIFACTS = "mlruns", "artifacts"
# Each table and column that holds the folder of a run or a model.
ARTEFACT_COLUMNS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)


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
                    with replacing(now / inner) as draft:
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
