"""Filling the clip store, with a Ray task for each video."""

from collections.abc import Mapping
from pathlib import Path

import ray

from actorlab.components.errors import Problem
from actorlab.components.platform.cluster import ray_cluster
from actorlab.components.progress import progress_bar
from actorlab.components.video.ingest import StoreSettings, ingest, is_stored
from actorlab.components.video.source import UnreadableVideo

TASKS_IN_FLIGHT = 1024


def fill_store(sources: Mapping[Path, Path], settings: StoreSettings) -> list[Problem]:
    """Make each missing entry from its source. A bad video is reported and the others go on."""
    waiting = [(source, entry) for entry, source in sources.items() if not is_stored(entry)]
    if not waiting:
        return []
    problems: list[Problem] = []
    running: list[ray.ObjectRef] = []
    with ray_cluster(), progress_bar("Storing videos", len(waiting), "video") as bar:
        while waiting or running:
            while waiting and len(running) < TASKS_IN_FLIGHT:
                running.append(_ingest.remote(*waiting.pop(), settings))
            done, running = ray.wait(running)
            problems += filter(None, ray.get(done))
            bar.update(len(done))
    return sorted(problems, key=lambda problem: problem.file)


@ray.remote(num_cpus=1)
def _ingest(source: Path, entry: Path, settings: StoreSettings) -> Problem | None:
    try:
        ingest(source, entry, settings)
    except UnreadableVideo as error:
        return error.as_problem()
    return None
