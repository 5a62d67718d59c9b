"""Filling the clip store, with a Ray task for each video."""

from collections.abc import Mapping
from pathlib import Path

import ray

from actorlab.components.platform.cluster import ray_cluster
from actorlab.components.progress import progress_bar
from actorlab.components.video.ingest import StoreSettings, ingest, is_stored
from actorlab.components.video.media import Media, UnreadableVideo

TASKS_IN_FLIGHT = 1024


def fill_store(sources: Mapping[Path, Media], settings: StoreSettings) -> dict[Path, UnreadableVideo]:
    """Make each missing entry from its source. Returns the entries that could not be made, and why."""
    waiting = [(source, entry) for entry, source in sources.items() if not is_stored(entry)]
    if not waiting:
        return {}
    failures: dict[Path, UnreadableVideo] = {}
    running: list[ray.ObjectRef] = []
    with ray_cluster(), progress_bar("Storing videos", len(waiting), "video") as bar:
        while waiting or running:
            while waiting and len(running) < TASKS_IN_FLIGHT:
                running.append(_ingest.remote(*waiting.pop(), settings))
            done, running = ray.wait(running)
            failures.update(filter(None, ray.get(done)))
            bar.update(len(done))
    return failures


@ray.remote(num_cpus=1)
def _ingest(source: Media, entry: Path, settings: StoreSettings) -> tuple[Path, UnreadableVideo] | None:
    try:
        ingest(source, entry, settings)
    except UnreadableVideo as error:
        return entry, error
    return None
