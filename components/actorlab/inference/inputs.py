"""From the videos that a user names to a job for each."""

import filecmp
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from actorlab.core.errors import ROWS_SHOWN, UserError
from actorlab.core.places import Place, Remote
from actorlab.data.dataset import Dataset
from actorlab.data.video_files import bare_name
from actorlab.inference.batch import RESULTS, Job
from actorlab.inference.predictor import checked_boxes
from actorlab.video.media import VIDEO_EXTENSIONS, Media, UnreadableVideo, printable

log = logging.getLogger(__name__)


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
    """Its videos go by the names that it gives them. `import` copies videos, so a job may have the original."""
    dataset = Dataset.load(folder)
    media = dataset.media(folder)
    name_of = {one.path.resolve(): name for name, one in media.items()}
    by_size = defaultdict(list)
    if any(job.media.path.resolve() not in name_of for job in jobs):
        for name, one in media.items():
            by_size[_size(one)].append(name)
    names = [name_of.get(job.media.path.resolve()) or _same_video(job, media, by_size) for job in jobs]
    named = {
        name: replace(job, name=name, media=replace(media[name], path=job.media.path.resolve()))
        for job, name in zip(jobs, names, strict=True)
        if name
    }
    if strangers := [job.address for job, name in zip(jobs, names, strict=True) if not name]:
        raise UserError(f"These are neither videos of {folder} nor copies of them: {', '.join(strangers)}.")
    keyframes, people = (table.groupby("video").indices for table in (dataset.keyframes, dataset.boxes))
    return [
        replace(
            job,
            keyframes=dataset.keyframes.seconds.to_numpy()[keyframes.get(name, [])],
            boxes=checked_boxes(dataset.boxes.iloc[people.get(name, [])]) if with_people else None,
        )
        for name, job in named.items()
    ]


def _same_video(job: Job, media: Mapping[str, Media], by_size: Mapping[int | None, list[str]]) -> str | None:
    """The name of the video that has this job's content. Of several, the one whose path ends most like the job's."""
    with job.opened() as given:
        if (size := _size(given)) is None:
            raise UnreadableVideo(given.path, "there is no such file")
        copies = [name for name in by_size.get(size, []) if _have_same_files(given, media[name])]
    likeness = {name: _shared_ending(job.media.path, media[name].path) for name in copies}
    best = [name for name in copies if likeness[name] == max(likeness.values())]
    if len(best) > 1:
        raise UserError(f"{job.address} is a copy of each of {', '.join(best)}. Give the dataset's own file.")
    return best[0] if best else None


def _shared_ending(one: Path, other: Path) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(one.parts[::-1], other.parts[::-1], strict=False))))


def _size(media: Media) -> int | None:
    return sum(file.stat().st_size for file in media.files()) if media.path.exists() else None


def _have_same_files(one: Media, other: Media) -> bool:
    ours, theirs = one.files(), other.files()
    return len(ours) == len(theirs) and all(
        filecmp.cmp(*pair, shallow=False) for pair in zip(ours, theirs, strict=True)
    )


def _path_of(place: Place) -> Path:
    """What names and rescoring rules go by. A link keeps its own name."""
    return Path(os.path.abspath(place)) if isinstance(place, Path) else Path("/", str(place))  # noqa: PTH100


def _files_in(folder: Place, out: Place) -> list[Place]:
    """Its videos. Any other file is named, unless it is hidden or is what an earlier run wrote."""
    top, results = _path_of(folder), _path_of(out).resolve()
    everything: Iterator[Place] = folder.rglob("*") if isinstance(folder, Path) else folder.files()
    files = {_path_of(place): place for place in everything}
    videos, others = [], []
    for path in sorted(files):
        is_hidden = any(part.startswith(".") for part in path.relative_to(top).parts)
        if is_hidden or any(path.resolve().is_relative_to(results / name) for name in RESULTS):
            continue
        if path.suffix.lower() in VIDEO_EXTENSIONS:
            videos.append(files[path])
        elif not path.is_dir() or path.is_symlink():
            others.append(printable(path.relative_to(top).as_posix()))
    if videos and others:
        _name_left_out(folder, others)
    return videos


def _name_left_out(folder: Place, names: list[str]) -> None:
    """By extension, so that thousands of pictures do not hide one recording."""
    by_suffix = defaultdict(list)
    for name in names:
        by_suffix[Path(name).suffix.lower()].append(name)
    log.warning("Left out of %s, for lack of a video's extension. To read one, give its own path:", folder)
    for alike in by_suffix.values():
        more = f" and {len(alike) - ROWS_SHOWN:,} more" if len(alike) > ROWS_SHOWN else ""
        log.warning("  %s%s", ", ".join(alike[:ROWS_SHOWN]), more)
