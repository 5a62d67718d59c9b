"""From the videos that a user names to a job for each."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from actorlab.components.data.dataset import Dataset
from actorlab.components.data.video_files import bare_name
from actorlab.components.errors import UserError
from actorlab.components.inference.batch import Job
from actorlab.components.places import Place, Remote
from actorlab.components.video.media import VIDEO_EXTENSIONS, Media, printable


def jobs_for(videos: Sequence[Place], out: Place) -> list[Job]:
    """Named by their paths from the folder that they share, without extensions unless two would then be alike."""
    places = {_path_of(file): file for video in videos for file in _files_in(video, out) or [video]}
    shared = os.path.commonpath([path.parent for path in places])
    full = {printable(path.relative_to(shared).as_posix()): path for path in places}
    bare = {bare_name(name): path for name, path in full.items()}
    return [
        Job(name, Media(path), stored_at=place if isinstance(place := places[path], Remote) else None)
        for name, path in (bare if len(bare) == len(full) else full).items()
    ]


def from_dataset(jobs: list[Job], folder: Path, with_people: bool) -> list[Job]:
    """Its videos go by the names that it gives them."""
    dataset = Dataset.load(folder)
    known = {
        media.path.resolve(): Job(name, replace(media, path=media.path.resolve()))
        for name, media in dataset.media(folder).items()
    }
    if strangers := [job.address for job in jobs if job.media.path.resolve() not in known]:
        raise UserError(f"These are not among the videos of {folder}: {', '.join(strangers)}.")
    keyframes, people = (table.groupby("video").indices for table in (dataset.keyframes, dataset.boxes))
    return [
        replace(
            job,
            keyframes=dataset.keyframes.seconds.to_numpy()[keyframes.get(job.name, [])],
            boxes=dataset.boxes.iloc[people.get(job.name, [])] if with_people else None,
        )
        for job in (known[one.media.path.resolve()] for one in jobs)
    ]


def _path_of(place: Place) -> Path:
    """What names and rescoring rules go by. A link keeps its own name."""
    return Path(os.path.abspath(place)) if isinstance(place, Path) else Path("/", str(place))  # noqa: PTH100


def _files_in(folder: Place, out: Place) -> list[Place]:
    """Without hidden files, and without what an earlier run rendered."""
    top, rendered = _path_of(folder), _path_of(out).resolve() / "rendered"
    everything: Iterator[Place] = folder.rglob("*") if isinstance(folder, Path) else folder.files()
    files = {_path_of(place): place for place in everything}
    return [
        files[path]
        for path in sorted(files)
        if path.suffix.lower() in VIDEO_EXTENSIONS
        and not any(part.startswith(".") for part in path.relative_to(top).parts)
        and not path.resolve().is_relative_to(rendered)
    ]
