"""Filling the clip store, with a Ray task for each video unless there are only a few small ones."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath, existing_paths
from actorlab.core.progress import progress_bar
from actorlab.runtime.environment import shared_storage
from actorlab.runtime.ray.cluster import NO_SHARED_DISK, current_node_id, has_cluster, ray_cluster
from actorlab.runtime.ray.executor import Outcome, RayExecutor, TaskWorker, retry_lost_workers
from actorlab.runtime.ray.resources import Resources, node_resources, require_resources
from actorlab.video.media import Media, UnreadableVideo
from actorlab.video.store import StoreSettings, entry_files, ingest

if TYPE_CHECKING:
    from actorlab.runtime.dvc.remote import DvcRemote

TASKS_IN_FLIGHT = 1024
FEW_VIDEOS, FEW_BYTES = 500, 30_000_000  # threads store this much before a private cluster would have started

_Ingested = tuple[StoragePath, UnreadableVideo | None]


@dataclass(frozen=True)
class IngestSource:
    """A video to store, with the hashes by which another node can fetch it from the DVC remote."""

    media: Media
    hashes: dict[Path, str]  # the MD5 of each of its files


def fill_store(
    sources: Mapping[StoragePath, IngestSource], settings: StoreSettings, root: Path
) -> dict[StoragePath, UnreadableVideo]:
    """Make each missing entry of the clip store from its source. Return those that could not be made, with why."""
    stored = existing_paths(file for entry in sources for file in entry_files(entry))
    waiting = [(source, entry) for entry, source in sources.items() if not stored.issuperset(entry_files(entry))]
    if not waiting:
        return {}
    is_small = _is_small([source for source, _ in waiting])
    outcomes = _in_threads(waiting, settings) if is_small else _on_cluster(waiting, settings, root)
    failures: dict[StoragePath, UnreadableVideo] = {}
    with progress_bar("Storing videos", len(waiting), "video") as bar:
        for entry, failure in outcomes:
            if failure:
                failures[entry] = failure
            bar.update()
    return failures


def _is_small(sources: list[IngestSource]) -> bool:
    files = [path for source in sources for path in source.hashes]
    if has_cluster() or len(sources) > FEW_VIDEOS or not all(map(Path.exists, files)):
        return False
    return sum(path.stat().st_size for path in files) <= FEW_BYTES


def _in_threads(waiting: list[tuple[IngestSource, StoragePath]], settings: StoreSettings) -> Iterator[_Ingested]:
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        yield from pool.map(lambda job: _ingest(job[0], job[1], settings, _SourceLocator(None)), waiting)
    finally:
        pool.shutdown(cancel_futures=True)


def _on_cluster(
    waiting: list[tuple[IngestSource, StoragePath]], settings: StoreSettings, root: Path
) -> Iterator[_Ingested]:
    with ray_cluster(), require_resources(Resources(1, False, 1)):
        node_resources()  # refuses a cluster that has no cores
        task, locator = ray.remote(num_cpus=1)(_ingest), _SourceLocator.for_workspace(root)
        slots = range(min(len(waiting), TASKS_IN_FLIGHT))
        workers = [TaskWorker(lambda job: task.remote(job[0], job[1], settings, locator)) for _ in slots]
        # Ray itself runs a lost task again: three times after a crash, and patiently while memory is short.
        with RayExecutor(workers, retry_lost_workers(1)) as executor:
            yield from map(Outcome.get, executor.run(waiting))


@dataclass(frozen=True)
class _SourceLocator:
    """Where a node finds the source videos: in the workspace, or in its DVC remote."""

    workspace_node: str | None  # the only node that has the workspace; None if they all do
    remote: DvcRemote | None = None

    @classmethod
    def for_workspace(cls, root: Path) -> _SourceLocator:
        if shared_storage() is None:
            return cls(None)
        from actorlab.runtime.dvc.remote import DvcRemote

        if (remote := DvcRemote.from_workspace(root)) and "RAY_ADDRESS" in os.environ:
            remote.require_access()
        return cls(current_node_id(), remote)

    @contextmanager
    def opened(self, source: IngestSource) -> Iterator[Media]:
        if (self.workspace_node is None or self.workspace_node == current_node_id()) and source.media.path.exists():
            yield source.media
            return
        from actorlab.runtime.dvc.remote import NO_REMOTE

        if self.remote is None:
            raise UserError(NO_REMOTE if self.workspace_node else NO_SHARED_DISK)
        folder = source.media.path.parent
        with scratch_folder() as scratch:
            self.remote.pull({str(path.relative_to(folder)): md5 for path, md5 in source.hashes.items()}, scratch)
            yield replace(source.media, path=scratch / source.media.path.name)


def _ingest(source: IngestSource, entry: StoragePath, settings: StoreSettings, locator: _SourceLocator) -> _Ingested:
    try:
        with locator.opened(source) as media:
            ingest(media, entry, settings)
    except UnreadableVideo as error:
        return entry, error
    return entry, None
