#!/usr/bin/env python3
"""The dataset in; checked tables, a clip store and a page about the data out."""

from collections.abc import Mapping
from pathlib import Path

from actorlab.cli.launch import Overrides, launch
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError, raise_if_problems
from actorlab.core.paths import StoragePath, prefetch_to_cache
from actorlab.core.section import fingerprint
from actorlab.data.classes import rename_classes, unlabelled_classes
from actorlab.data.dataset import Dataset, PreparedDataset
from actorlab.data.gaps import DatasetGaps
from actorlab.data.profile import DatasetProfile, left_out_notes
from actorlab.data.splits import assign_splits, drop_leaked_videos, group_duplicate_videos, split_units
from actorlab.reports.dataset import write_dataset_report
from actorlab.runtime.mlflow.tracking import tracked
from actorlab.runtime.ray.ingest import IngestSource, fill_store
from actorlab.runtime.stages import PREPARE
from actorlab.runtime.workspace import Workspace
from actorlab.video.media import UnreadableVideo
from actorlab.video.store import entry_files, open_stored
from actorlab.video.timeline import Timeline

REPORT = "reports/data"
HAS_PROBLEMS = "{} has problems. `actorlab check --decode --json` lists every row."
REPLACE_OR_SKIP = "replace the file with a whole copy, or set data.skip_bad_videos to true."


def prepare(overrides: Overrides = None) -> Path:
    """Check the dataset, choose its validation videos, fill the clip store, and write a page about the data."""
    workspace = Workspace(overrides)
    with workspace.locking(PREPARE):
        destination = _prepare(workspace)
        prepared = PreparedDataset.load(destination, workspace.store)
    profile = DatasetProfile.from_dataset(prepared.dataset)
    report = workspace.root / REPORT if destination == workspace.root / PREPARE.output else destination / "report"
    with tracked(workspace, "prepare") as run:
        with atomic_write(report) as draft:
            write_dataset_report(draft, prepared, profile)
        run.report(0, {f"data/{name}": getattr(profile, name) for name in ("videos", "keyframes", "boxes")})
        run.attach(report, "report")
    print(*profile.warnings(), f"A picture of the data is in {report / 'index.html'}", sep="\n")
    return destination


def prepared_data(workspace: Workspace) -> PreparedDataset:
    """For the later flows: what `prepare` makes, made now if any of it is missing."""
    with workspace.locking(PREPARE):
        prepared = PreparedDataset.load(workspace.find(PREPARE) or _prepare(workspace), workspace.store)
    entries, unreadable = _store_videos(workspace, prepared.dataset, workspace.dataset_folder)
    raise_if_problems([error.as_problem() for error in unreadable.values()], "Some videos cannot be read.")
    if entries.items() <= prepared.entries.items():
        return prepared
    return _without_gaps(prepared.dataset, entries, _timelines(entries))  # the store has a new format


def extra_data(workspace: Workspace, name: str) -> PreparedDataset:
    """Another dataset under data/, checked and stored. Its videos that came with no split are for training."""
    checked = _checked(workspace, workspace.extra_folder(name))
    dataset = checked.dataset.with_video_columns(split=checked.dataset.videos.split.fillna("train"))
    if not (dataset.videos.split == "train").any():
        raise UserError(f"The dataset {name} has only val and test videos, which are never trained on.")
    for note in left_out_notes(dataset.manifest.left_out):
        print(f"{name}: {note}")
    return PreparedDataset(dataset, checked.entries)


def _checked(workspace: Workspace, folder: Path) -> PreparedDataset:
    from actorlab.data import checks  # here, so that later flows do not wait for Great Expectations

    dataset = Dataset.load(folder)
    raise_if_problems(checks.find_schema_problems(dataset), HAS_PROBLEMS.format(folder))
    entries, unreadable = _store_videos(workspace, dataset, folder)
    if workspace.settings.data.skip_bad_videos:
        dataset, unreadable = dataset.without_videos({video: error.reason for video, error in unreadable.items()}), {}
    timelines = _timelines(entries)
    durations = {video: timeline.duration for video, timeline in timelines.items()}
    problems = [error.as_problem(REPLACE_OR_SKIP) for error in unreadable.values()]
    raise_if_problems([*problems, *checks.find_problems(dataset, durations)], HAS_PROBLEMS.format(folder))
    return _without_gaps(dataset, entries, timelines)


def _timelines(entries: Mapping[str, StoragePath]) -> dict[str, Timeline]:
    prefetch_to_cache(entry_files(entry)[1] for entry in entries.values())
    return {video: open_stored(entry).timeline for video, entry in entries.items()}


def _without_gaps(
    dataset: Dataset, entries: Mapping[str, StoragePath], timelines: Mapping[str, Timeline]
) -> PreparedDataset:
    """Nothing is trained or scored on a keyframe that has no sound picture. The manifest names each gap."""
    gaps = DatasetGaps.from_dataset(dataset, timelines)
    kept = gaps.dataset_without_gaps().without_videos(gaps.reasons())
    if kept.keyframes.empty:
        raise_if_problems(gaps.problems(any_damage=False), "No keyframe has a sound picture.")
    return PreparedDataset(kept, {video: entries[video] for video in kept.videos.video})


def _prepare(workspace: Workspace) -> Path:
    from actorlab.data import checks

    checked, settings = _checked(workspace, workspace.dataset_folder), workspace.settings.data
    dataset, heading = checked.dataset, HAS_PROBLEMS.format(workspace.dataset_folder)
    if unlabelled := unlabelled_classes(dataset):
        print(f"Left out the classes that no video is labelled for: {', '.join(unlabelled)}.")
        dataset = rename_classes(dataset, dict.fromkeys(unlabelled))
    media, hashes_of = dataset.media(workspace.dataset_folder), workspace.data_version.hashes_of
    contents = {video: fingerprint(list(hashes_of(one).values())) for video, one in media.items()}
    split = assign_splits(group_duplicate_videos(dataset, contents), settings)
    if not (dataset.videos.split == "val").any():
        raise_if_problems(checks.find_split_problems(split.videos, split_units(split.videos, settings)), heading)
    split = drop_leaked_videos(split, contents)

    destination = workspace.destination(PREPARE)
    with workspace.writing(PREPARE, destination) as draft:
        PreparedDataset(split, checked.entries).save(draft)
    sizes = ", ".join(f"{count} {name}" for name, count in split.videos.split.value_counts().items())
    print(f"Prepared {split.summary()} ({sizes}) in {destination}.")
    return destination


def _store_videos(
    workspace: Workspace, dataset: Dataset, folder: Path
) -> tuple[dict[str, StoragePath], dict[str, UnreadableVideo]]:
    """The entry in the store of each sound video, and what is wrong with the others."""
    media, settings = dataset.media(folder), workspace.settings.store
    entries, sources, unreadable = {}, {}, {}
    for video, one in media.items():
        if hashes := workspace.data_version.hashes_of(one):
            entries[video] = entry = workspace.store / settings.key(one, list(hashes.values()))
            sources[entry] = IngestSource(one, hashes)
        else:
            unreadable[video] = UnreadableVideo(one.path, "there is no such file under data/")
    failures = fill_store(sources, settings, workspace.root)
    for video in [video for video, entry in entries.items() if entry in failures]:
        unreadable[video] = UnreadableVideo(media[video].path, failures[entries.pop(video)].reason)
    return entries, unreadable


if __name__ == "__main__":
    launch(prepare)
