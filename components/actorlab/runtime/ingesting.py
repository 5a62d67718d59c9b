"""Filling the clip store, with a Ray task for each video unless there is little to do."""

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
from actorlab.core.places import Place, present
from actorlab.core.progress import progress_bar
from actorlab.runtime.addresses import storage
from actorlab.runtime.capacity import needing, node_resources
from actorlab.runtime.cluster import NO_SHARED_DISK, has_cluster, ray_cluster, result_of, this_node
from actorlab.runtime.placement import Share
from actorlab.video.ingest import StoreSettings, ingest
from actorlab.video.layout import files_of
from actorlab.video.media import Media, UnreadableVideo

if TYPE_CHECKING:
    from actorlab.runtime.storage.dvc_remote import DvcRemote

TASKS_IN_FLIGHT = 1024
FEW_VIDEOS, FEW_BYTES = 500, 30_000_000  # threads store so little sooner than a private cluster starts

Outcome = tuple[Place, UnreadableVideo | None]


@dataclass(frozen=True)
class Source:
    media: Media
    hashes: dict[Path, str]  # of its files


def fill_store(sources: Mapping[Place, Source], settings: StoreSettings, root: Path) -> dict[Place, UnreadableVideo]:
    """Make each missing entry from its source in the workspace. Returns the entries that could not be made, and why."""
    stored = present(file for entry in sources for file in files_of(entry))
    waiting = [(source, entry) for entry, source in sources.items() if not stored.issuperset(files_of(entry))]
    if not waiting:
        return {}
    is_little = _is_little([source for source, _ in waiting])
    outcomes = _in_threads(waiting, settings) if is_little else _on_cluster(waiting, settings, root)
    failures: dict[Place, UnreadableVideo] = {}
    with progress_bar("Storing videos", len(waiting), "video") as bar:
        for entry, failure in outcomes:
            if failure:
                failures[entry] = failure
            bar.update()
    return failures


def _is_little(sources: list[Source]) -> bool:
    files = [path for source in sources for path in source.hashes]
    if has_cluster() or len(sources) > FEW_VIDEOS or not all(map(Path.exists, files)):
        return False
    return sum(path.stat().st_size for path in files) <= FEW_BYTES


def _in_threads(waiting: list[tuple[Source, Place]], settings: StoreSettings) -> Iterator[Outcome]:
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        yield from pool.map(lambda job: _ingest(job[0], job[1], settings, _Origin(None)), waiting)
    finally:
        pool.shutdown(cancel_futures=True)


def _on_cluster(waiting: list[tuple[Source, Place]], settings: StoreSettings, root: Path) -> Iterator[Outcome]:
    with ray_cluster(), needing(Share(1, False, 1)):
        node_resources()  # refuses a cluster that has no cores
        task, origin = ray.remote(num_cpus=1)(_ingest), _Origin.of(root)
        running: list[ray.ObjectRef] = []
        while waiting or running:
            while waiting and len(running) < TASKS_IN_FLIGHT:
                running.append(task.remote(*waiting.pop(), settings, origin))
            (done,), running = ray.wait(running)
            yield result_of(done)


@dataclass(frozen=True)
class _Origin:
    """Where a node finds the sources."""

    home: str | None  # the only node that has the workspace; None if they all do
    remote: DvcRemote | None = None

    @classmethod
    def of(cls, root: Path) -> _Origin:
        if storage() is None:
            return cls(None)
        from actorlab.runtime.storage.dvc_remote import DvcRemote

        if (remote := DvcRemote.of(root)) and "RAY_ADDRESS" in os.environ:
            remote.place.require_access()
        return cls(this_node(), remote)

    @contextmanager
    def opened(self, source: Source) -> Iterator[Media]:
        if (self.home is None or self.home == this_node()) and source.media.path.exists():
            yield source.media
            return
        from actorlab.runtime.storage.dvc_remote import NO_REMOTE

        if self.remote is None:
            raise UserError(NO_REMOTE if self.home else NO_SHARED_DISK)
        folder = source.media.path.parent
        with scratch_folder() as scratch:
            self.remote.pull({str(path.relative_to(folder)): md5 for path, md5 in source.hashes.items()}, scratch)
            yield replace(source.media, path=scratch / source.media.path.name)


def _ingest(source: Source, entry: Place, settings: StoreSettings, origin: _Origin) -> Outcome:
    try:
        with origin.opened(source) as media:
            ingest(media, entry, settings)
    except UnreadableVideo as error:
        return entry, error
    return entry, None
