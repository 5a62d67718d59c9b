"""Where things are in a workspace, which code it runs, and the locks that make its commands take turns."""

import hashlib
import logging
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from actorlab.core.errors import UserError
from actorlab.core.paths import checksum
from actorlab.core.section import fingerprint

PACKAGE = Path(str(resources.files("actorlab"))).resolve()
DATA = "data"
# DVC deletes a stage's outputs before it runs, so what is costly to rebuild lives here.
CACHE = Path(".actorlab")
STORE = CACHE / "store"
EXTERNAL = "external"  # under data/: weights, boxes and masks, which belong to no dataset
SHIPPED = CACHE / "shipped-data.json"  # in a copy of a workspace that has no videos: all that data/ should hold
VERSION_FILE = "actorlab.version"  # the release that wrote the generated files; the checkout has none
CODE_LINK = CACHE / "code"  # leads to the installed package, so that DVC can see an upgrade
LOCKS = CACHE / "locks"
QUIET_SECONDS = 2  # of waiting for a lock, before the user is told

log = logging.getLogger(__name__)


def find_workspace(start: Path) -> Path | None:
    """Return the nearest folder, from `start` upwards, that is a workspace."""
    start = start.resolve()
    return next(filter(_is_workspace, (start, *start.parents)), None)


def _is_workspace(root: Path) -> bool:
    """Other DVC projects have these files too, and nothing of ours may be written into them."""
    has_files = all((root / name).exists() for name in ("params.yaml", "dvc.yaml", "flows"))
    return has_files and ((root / VERSION_FILE).exists() or b"actorlab prepare" in (root / "dvc.yaml").read_bytes())


def current_workspace() -> Path:
    """Return the root of the workspace that holds the current folder."""
    if (root := find_workspace(Path.cwd())) is None:
        raise UserError(f"{Path.cwd()} is not in a workspace. Make one with `actorlab init DIR`, and go there.")
    return root


def is_outdated(root: Path) -> bool:
    """Tell whether a workspace's generated files are those of another installation."""
    noted = root / VERSION_FILE
    return (root / CODE_LINK).resolve() != PACKAGE or (noted.exists() and noted.read_text().strip() != code_version())


def store_for(dataset: Path) -> Path | None:
    """Return the clip store of the workspace that holds this dataset."""
    root = find_workspace(dataset)
    return root / STORE if root else None


def provenance(root: Path) -> dict[str, str]:
    """Return MLflow's tags for the commit, and for whether tracked files differ. A job's folder has only a hash."""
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
    """Return the release's number, with a hash that tells apart two installs from git."""
    return f"{version('actorlab')}+{source_hash('.')}"


@cache
def source_hash(*parts: str) -> str:
    """Hash the Python source of these files and folders, which are named by their paths within the package."""
    places = [PACKAGE / part for part in parts]
    sources = [path for place in places for path in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]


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
