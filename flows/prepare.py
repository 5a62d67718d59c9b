#!/usr/bin/env python3
"""The dataset in, checked tables and a clip store out."""

from pathlib import Path

from actorlab.components.data.dataset import Dataset
from actorlab.components.data.prepared import Prepared
from actorlab.components.data.splits import assign_splits, split_units
from actorlab.components.errors import Problem, refuse_if_any
from actorlab.components.platform.ingesting import fill_store
from actorlab.components.platform.stages import PREPARE
from actorlab.components.platform.workspace import Workspace
from actorlab.components.video.ingest import is_stored
from actorlab.components.video.reader import open_stored
from actorlab.components.video.source import UnreadableVideo
from actorlab.flows.launch import Overrides, launch


def prepare(overrides: Overrides = None) -> Path:
    """Check the dataset, choose its validation videos, and put every video in the clip store."""
    return _prepare(Workspace(overrides))


def prepared_data(workspace: Workspace) -> Prepared:
    """For the later flows: what `prepare` makes, made now if any of it is missing."""
    prepared = Prepared.load(workspace.find(PREPARE) or _prepare(workspace), workspace.store)
    refuse_if_any(_store_videos(workspace, prepared.dataset)[1], "Some videos cannot be read.")
    return prepared


def _prepare(workspace: Workspace) -> Path:
    from actorlab.components.data import checks  # here, so that later flows do not wait for Great Expectations

    dataset, settings = Dataset.load(workspace.dataset_folder), workspace.settings.data
    heading = f"{workspace.dataset_folder} has problems. `actorlab check --json` lists every row."
    refuse_if_any(checks.find_schema_problems(dataset), heading)
    entries, unreadable = _store_videos(workspace, dataset)
    durations = {video: open_stored(entry).timeline.duration for video, entry in entries.items() if is_stored(entry)}
    refuse_if_any([*unreadable, *checks.find_problems(dataset, durations)], heading)
    checks.note_divided_groups(dataset)

    split = assign_splits(dataset, settings)
    if not (dataset.videos.split == "val").any():
        refuse_if_any(checks.find_split_problems(split.videos, split_units(split.videos, settings)), heading)

    destination = workspace.destination(PREPARE)
    with workspace.writing(PREPARE, destination) as draft:
        Prepared(split, entries).save(draft)
    sizes = ", ".join(f"{count} {name}" for name, count in split.videos.split.value_counts().items())
    print(f"Prepared {dataset.summary()} ({sizes}) in {destination}.")
    return destination


def _store_videos(workspace: Workspace, dataset: Dataset) -> tuple[dict[str, Path], list[Problem]]:
    """Each video's entry in the store, and the videos that could not be put there."""
    files, hashes = dataset.video_files(workspace.dataset_folder), workspace.data_version.files
    settings = workspace.settings.store
    entries = {video: workspace.store / settings.key(hashes[path]) for video, path in files.items() if path in hashes}
    absent = [
        UnreadableVideo(path, "it is not under data/").as_problem() for path in files.values() if path not in hashes
    ]
    return entries, absent + fill_store({entry: files[video] for video, entry in entries.items()}, settings)


if __name__ == "__main__":
    launch(prepare)
