"""The version of a workspace's data, and tracking it in data.dvc."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from ruamel.yaml import YAML

from actorlab.core.errors import UserError
from actorlab.runtime.dvc.repo import open_repo
from actorlab.runtime.layout import CACHE, DATA, SHIPPED, VERSION_FILE, find_workspace
from actorlab.video.media import Media, is_image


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
    """Do what `dvc add data` does."""
    with open_repo(root) as repo:
        repo.add(DATA)


def tracked_hash(root: Path) -> str | None:
    """Return the hash of the data that data.dvc points to."""
    pointer = root / f"{DATA}.dvc"
    return YAML(typ="safe").load(pointer)["outs"][0]["md5"] if pointer.exists() else None


@dataclass(frozen=True)
class DataVersion:
    """The hash of data/, and of each file in it."""

    hash: str  # as in data.dvc
    files: dict[Path, str]  # each file's MD5

    @classmethod
    def of(cls, root: Path) -> DataVersion:
        """Hash data/ as it is now, tracked or not. DVC remembers the hashes of unchanged files."""
        if (root / SHIPPED).exists():
            noted = json.loads((root / SHIPPED).read_bytes())
            return cls(noted["hash"], {root / DATA / name: md5 for name, md5 in noted["files"].items()})

        from dvc_data.hashfile.build import build
        from dvc_data.hashfile.tree import Tree

        with open_repo(root, in_root=False) as repo:
            _, _, tree = build(repo.cache.local, str(root / DATA), repo.fs, "md5", dry_run=True, ignore=repo.dvcignore)
        assert isinstance(tree, Tree)
        return cls(str(tree.oid), {root.joinpath(DATA, *key): str(info.value) for key, _, info in tree if info})

    def hashes_of(self, media: Media) -> dict[Path, str]:
        """Return the hash of a video's file, or those of its frames in order. They need not be on this disk."""
        paths = [media.path] if media.path in self.files else sorted(filter(is_image, self._folders[media.path]))
        return {path: self.files[path] for path in paths}

    @cached_property
    def _folders(self) -> dict[Path, list[Path]]:
        folders = defaultdict(list)
        for path in self.files:
            folders[path.parent].append(path)
        return folders
