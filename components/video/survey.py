"""The timelines of many source videos."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

from actorlab.components.errors import Problem
from actorlab.components.progress import progress_bar
from actorlab.components.video.source import UnreadableVideo, read_timeline
from actorlab.components.video.timeline import Timeline


def survey(paths: Mapping[str, Path]) -> tuple[dict[str, Timeline], list[Problem]]:
    """Decode every video: the timelines of the sound ones, and what is wrong with the rest."""
    timelines, problems = {}, []
    pool = ThreadPoolExecutor(cpu_count())
    try:
        readings = {name: pool.submit(read_timeline, path) for name, path in paths.items()}
        with progress_bar("Reading videos", len(paths), "video") as bar:
            for name, reading in readings.items():
                try:
                    timelines[name] = reading.result()
                except UnreadableVideo as error:
                    problems.append(error.as_problem())
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)
    return timelines, problems
