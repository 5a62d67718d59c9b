"""What git and DVC know about a workspace."""

import hashlib
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from ruamel.yaml import YAML

from actorlab.core.atomic import replacing
from actorlab.core.errors import UserError
from actorlab.core.places import checksum
from actorlab.core.section import fingerprint
from actorlab.video.media import Media, is_image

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


@contextmanager
def changing_dataset(dataset: Path) -> Iterator[None]:
    """Wait until no other command is changing the dataset, and update data.dvc afterwards if it is a workspace's."""
    root, dataset = _workspace_tracking(dataset), dataset.resolve()
    # A workspace's datasets share data.dvc, and so one lock. It lies outside data/, which DVC hashes.
    lock = root / CACHE / "locks/data.lock" if root else dataset.with_name(f".{dataset.name}.lock")
    with FileLock(lock):
        try:
            yield
            if root:
                track_data(root)
        finally:
            lock.unlink()  # a waiting process notices, and locks a new file


def _workspace_tracking(dataset: Path) -> Path | None:
    """The workspace whose data/ this folder is, or is in. Its tracked data must be there to be added to."""
    root = find_workspace(dataset)
    if root is None or not dataset.resolve().is_relative_to(root / DATA):
        return None
    is_checkout = not (root / VERSION_FILE).exists()  # which tracks only the sample, and can draw it again
    if tracked_hash(root) and not (root / DATA).exists() and not is_checkout:
        raise UserError(
            f"{root} tracks data that is not here. Run `dvc pull` to add to it, or remove data.dvc to drop it."
        )
    return root


def track_data(root: Path) -> None:
    run_tool(root, "dvc", "add", "--quiet", DATA)


def tracked_hash(root: Path) -> str | None:
    """The hash of the data that data.dvc points to."""
    pointer = root / f"{DATA}.dvc"
    return YAML(typ="safe").load(pointer)["outs"][0]["md5"] if pointer.exists() else None


@dataclass(frozen=True)
class DataVersion:
    hash: str  # as in data.dvc
    files: dict[Path, str]  # each file's MD5

    @classmethod
    def of(cls, root: Path) -> DataVersion:
        """Of data/ as it is now, tracked or not. DVC remembers the hashes of unchanged files."""
        if (root / SHIPPED).exists():
            noted = json.loads((root / SHIPPED).read_bytes())
            return cls(noted["hash"], {root / DATA / name: md5 for name, md5 in noted["files"].items()})

        from dvc.repo import Repo
        from dvc_data.hashfile.build import build
        from dvc_data.hashfile.tree import Tree

        with Repo(str(root)) as repo:
            _, _, tree = build(repo.cache.local, str(root / DATA), repo.fs, "md5", dry_run=True, ignore=repo.dvcignore)
        assert isinstance(tree, Tree)
        return cls(str(tree.oid), {root.joinpath(DATA, *key): str(info.value) for key, _, info in tree if info})

    def hashes_of(self, media: Media) -> dict[Path, str]:
        """Of its file, or of its folder's frames in order. They need not be on this disk."""
        paths = [media.path] if media.path in self.files else sorted(filter(is_image, self._folders[media.path]))
        return {path: self.files[path] for path in paths}

    @cached_property
    def _folders(self) -> dict[Path, list[Path]]:
        folders = defaultdict(list)
        for path in self.files:
            folders[path.parent].append(path)
        return folders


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
        with replacing(path) as draft:
            draft.write_text(code_version() + "\n")
