"""Checking a workspace's datasets, and storing their videos in the clip store."""

from pathlib import Path

from actorlab.core.errors import UserError, raise_if_problems
from actorlab.core.paths import StoragePath, prefetch_to_cache
from actorlab.data.dataset import Dataset, PreparedDataset
from actorlab.data.gaps import DatasetGaps
from actorlab.data.profile import left_out_notes
from actorlab.runtime.ray.ingest import IngestSource, fill_store
from actorlab.runtime.workspace import Workspace
from actorlab.video.media import UnreadableVideo
from actorlab.video.store import entry_files, open_stored

HAS_PROBLEMS = "{} has problems. `actorlab check --decode --json` lists every row."
REPLACE_OR_SKIP = "replace the file with an undamaged copy, or set data.skip_bad_videos to true."


def check_and_store(workspace: Workspace, folder: Path) -> PreparedDataset:
    """Check a dataset and store its videos. Keyframes that have no usable frame are left out, and noted."""
    from actorlab.data import checks  # here, so that later stages do not wait for Great Expectations

    dataset, heading = Dataset.load(folder), HAS_PROBLEMS.format(folder)
    raise_if_problems(checks.find_schema_problems(dataset), heading)
    entries, unreadable = _store_videos(workspace, dataset, folder)
    if workspace.settings.data.skip_bad_videos:
        dataset, unreadable = dataset.without_videos({video: error.reason for video, error in unreadable.items()}), {}
    prefetch_to_cache(entry_files(entry)[1] for entry in entries.values())
    timelines = {video: open_stored(entry).timeline for video, entry in entries.items()}
    problems = [error.as_problem(REPLACE_OR_SKIP) for error in unreadable.values()]
    problems += checks.find_problems(dataset, {video: timeline.duration for video, timeline in timelines.items()})
    raise_if_problems(problems, heading)

    gaps = DatasetGaps.from_dataset(dataset, timelines)
    kept = gaps.dataset_without_gaps().without_videos(gaps.reasons())
    if kept.keyframes.empty:
        raise_if_problems(gaps.problems(any_damage=False), "No keyframe has a usable frame.")
    return PreparedDataset(kept, {video: entries[video] for video in kept.videos.video})


def extra_dataset(workspace: Workspace, name: str) -> PreparedDataset:
    """Return another dataset under data/, checked and stored. Its videos that have no split are for training."""
    checked = check_and_store(workspace, workspace.extra_folder(name))
    dataset = checked.dataset.with_video_columns(split=checked.dataset.videos.split.fillna("train"))
    if not (dataset.videos.split == "train").any():
        raise UserError(f"The dataset {name} has only val and test videos, which are never trained on.")
    for note in left_out_notes(dataset.manifest.left_out):
        print(f"{name}: {note}")
    return PreparedDataset(dataset, checked.entries)


def refill_store(workspace: Workspace, dataset: Dataset) -> None:
    """Store those videos of the main dataset that the clip store lacks, as it does in a new clone."""
    _, unreadable = _store_videos(workspace, dataset, workspace.dataset_folder)
    raise_if_problems([error.as_problem() for error in unreadable.values()], "Some videos cannot be read.")


def _store_videos(
    workspace: Workspace, dataset: Dataset, folder: Path
) -> tuple[dict[str, StoragePath], dict[str, UnreadableVideo]]:
    """Return the store's entry for each readable video, and the error of each other one."""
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
