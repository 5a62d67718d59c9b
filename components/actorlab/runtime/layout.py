"""What git and DVC know about a workspace."""

import hashlib
import logging
import os
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.paths import checksum
from actorlab.core.section import fingerprint

PACKAGE = Path(str(resources.files("actorlab")))
DATA = "data"
# DVC deletes a stage's outputs before it runs, so what is costly to rebuild lives here.
CACHE = Path(".actorlab")
STORE = CACHE / "store"
EXTERNAL = "external"  # under data/: weights, boxes and masks, which belong to no dataset
SHIPPED = CACHE / "shipped-data.json"  # in a copy of a workspace that has no videos: all that data/ should hold
VERSION_FILE = "actorlab.version"


def find_workspace(start: Path) -> Path | None:
    """The nearest folder, from `start` upwards, that is a workspace."""
    start = start.resolve()
    marks = ("params.yaml", "dvc.yaml", "flows")
    return next((root for root in (start, *start.parents) if all((root / mark).exists() for mark in marks)), None)


def store_for(dataset: Path) -> Path | None:
    """The clip store of the workspace that holds this dataset."""
    root = find_workspace(dataset)
    return root / STORE if root else None


def run_tool(root: Path, *command: str, also_fine: Collection[int] = ()) -> None:
    """Run a tool in a workspace with this Python's programs on the PATH, whether or not it is activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if subprocess.run(command, cwd=root, env=os.environ | {"PATH": path}).returncode not in (0, *also_fine):
        raise UserError(f"`{' '.join(command)}` failed in {root}; its own message is above.")


def provenance(root: Path) -> dict[str, str]:
    """As MLflow's tags: the commit, and whether tracked files differ from it. A job's own folder has only a hash."""
    if (root / SHIPPED).exists():
        files = {str(path.relative_to(root)): checksum(path) for path in root.rglob("*.py")}
        return {"actorlab.code_hash": fingerprint(code_version(), files)}

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True).stdout.strip()

    changed = git("status", "--porcelain", "--untracked-files=no", "--", ":!dvc.lock")
    commit = git("rev-parse", "--verify", "--quiet", "HEAD") or "none"
    return {"mlflow.source.git.commit": commit, "git.dirty": str(bool(changed)).lower()}


@cache
def code_version() -> str:
    """The release, with a hash that tells apart two installs from git."""
    return f"{version('actorlab')}+{source_hash('.')}"


@cache
def source_hash(*parts: str) -> str:
    """Of these files and folders, by their paths from the package's root."""
    places = [PACKAGE / part for part in parts]
    sources = [path for place in places for path in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]


def note_code_version(root: Path) -> None:
    """Outside the checkout, stages depend on this file, so an upgrade reruns them."""
    path = root / VERSION_FILE
    if path.exists() and path.read_text().strip() != code_version():
        with atomic_write(path) as draft:
            draft.write_text(code_version() + "\n")


# JOINED: Locks that make commands take turns with whatever they read, change and write back.

LOCKS = Path(".actorlab/locks")
QUIET_SECONDS = 2

log = logging.getLogger(__name__)


@contextmanager
def locked(root: Path, name: str) -> Iterator[None]:
    """Hold the lock `name` of the workspace `root`. The system releases it if this process dies."""
    lock = FileLock(root / LOCKS / f"{name}.lock")
    try:
        held = lock.acquire(QUIET_SECONDS)
    except Timeout:
        log.info("Waiting for another command, which holds %s.", lock.lock_file)
        held = lock.acquire()
    with held:
        yield
