"""Many videos into one folder of files. Each video is written apart first, so a bad one costs only itself."""

import filecmp
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import MAX_ROWS_SHOWN, UserError
from actorlab.core.paths import (
    RemotePath,
    StoragePath,
    cached_copy,
    fresh_copy,
    map_in_threads,
    share_with_nodes,
    staged_write,
)
from actorlab.data.classes import class_ids
from actorlab.data.dataset import Dataset
from actorlab.data.exporters.ava import write_label_map
from actorlab.data.importing.video_index import canonical_name
from actorlab.inference import writers as tables
from actorlab.inference.predictions import PREDICTION_COLUMNS, SEGMENT_COLUMNS
from actorlab.inference.predictor import Predictor, checked_boxes, gap_note, name_for_rules
from actorlab.inference.writers import cvat_writer, video_writer
from actorlab.video.media import VIDEO_EXTENSIONS, Media, UnreadableVideo, printable_name
from actorlab.video.store import ensure_stored
from actorlab.video.timeline import Gap

PREDICTIONS_FILE, SEGMENTS_FILE, AVA, LABEL_MAP = "predictions.csv", "segments.csv", "ava.csv", "labels.pbtxt"
RENDERED, CVAT = "rendered/{}.mp4", "cvat/{}.xml"
RESULTS = PREDICTIONS_FILE, SEGMENTS_FILE, AVA, LABEL_MAP, Path(RENDERED).parent


@dataclass(frozen=True)
class VideoJob:
    name: str
    media: Media
    keyframes: np.ndarray | None = None
    boxes: pd.DataFrame | None = None
    stored_at: StoragePath | None = None  # if its file is not on this disk

    @property
    def address(self) -> str:
        return printable_name(str(self.stored_at or self.media.path))

    @contextmanager
    def opened(self) -> Iterator[Media]:
        if self.stored_at and not self.stored_at.exists():
            raise UnreadableVideo(self.media.path, "there is no such file")
        with fresh_copy(self.stored_at or self.media.path) as path:
            yield replace(self.media, path=path)

    @property
    def name_for_rules(self) -> str:
        """Only a dataset's name for it does not depend on which other videos were given."""
        return name_for_rules(self.media.path) if self.keyframes is None else self.name


class VideoResult(NamedTuple):
    fault: str = ""  # why the video has no predictions
    notes: str = ""  # a line for each span of it that was left out


@dataclass(frozen=True)
class BatchPredictor:
    """It is pickled to each process that shares the work, and loads its model there."""

    model: StoragePath
    jobs: Sequence[VideoJob]
    parts: StoragePath
    interval: float = 1.0
    stored: bool = False  # read the videos through a clip store
    store: Path | None = None  # None keeps no video in it for longer than it is needed
    render: bool = False
    cvat: bool = False
    ava: bool = False
    time_offset: float = 0

    @cached_property
    def predictor(self) -> Predictor:
        with cached_copy(self.model) as folder:
            return Predictor(folder)

    def uploaded_to(self, scratch: RemotePath) -> BatchPredictor:
        """For nodes that do not share this disk."""

        def carry(job: VideoJob) -> VideoJob:
            is_here = job.stored_at is None and job.media.path.exists()
            return replace(job, stored_at=share_with_nodes(job.media.path, scratch)) if is_here else job

        assert isinstance(self.model, Path)
        jobs = map_in_threads(carry, self.jobs)
        return replace(
            self, model=share_with_nodes(self.model, scratch), jobs=jobs, parts=scratch / "parts", store=None
        )

    def run(self, number: int, on_progress: Callable[[float], object] = lambda seconds: None) -> VideoResult:
        """Write one job's part."""
        job, predictor, gaps = self.jobs[number], self.predictor, list[Gap]()
        try:
            with job.opened() as video, staged_write(self.parts / str(number)) as folder, ExitStack() as files:
                folder.mkdir()
                writers = self._writers(replace(job, media=video), folder, files)
                if self.stored:
                    store = self.store or files.enter_context(scratch_folder())
                    entry = ensure_stored(video, store, predictor.bundle.store)
                    video = replace(video, path=entry, start=video.start or 0)
                asked = self.interval, job.boxes, job.keyframes, job.name_for_rules
                for moment in predictor.stream(video, *asked, on_gap=gaps.append):
                    for write in writers:
                        write(moment)
                    on_progress(moment.seconds)
        except UnreadableVideo as error:
            return VideoResult(error.reason)
        except UserError, OSError:  # of the options, the model or the disk, which the other videos would meet too
            raise
        except Exception as error:
            return VideoResult(f"it made prediction fail with {error!r}")
        return VideoResult(notes="\n".join(gap_note(job.address, gap) for gap in gaps))

    def merge_parts(self, numbers: Sequence[int], out: StoragePath) -> None:
        """These jobs' parts become the files in `out`."""
        headers: dict[str, list[str]] = {PREDICTIONS_FILE: PREDICTION_COLUMNS, SEGMENTS_FILE: SEGMENT_COLUMNS} | (
            {AVA: []} if self.ava else {}
        )
        with ExitStack() as drafts:
            files = {
                name: drafts.enter_context(drafts.enter_context(staged_write(out / name)).open("wb"))
                for name in headers
            }
            for name, header in headers.items():
                files[name].write(",".join(header).encode() + b"\n" if header else b"")
            for number in numbers:
                whole = {LABEL_MAP: out / LABEL_MAP} if self.ava and number == numbers[0] else {}
                with fresh_copy(self.parts / str(number)) as part:
                    for name, file in files.items():
                        with (part / name).open("rb") as rows:
                            shutil.copyfileobj(rows, file)
                    for pattern, place in {**whole, **self.video_outputs(self.jobs[number], out)}.items():
                        with staged_write(place) as draft:
                            shutil.move(part / Path(pattern).name, draft)

    def video_outputs(self, job: VideoJob, out: StoragePath) -> Mapping[str, StoragePath]:
        wanted = [RENDERED] * self.render + [CVAT] * self.cvat
        return {pattern: out / pattern.format(job.name) for pattern in wanted}

    def _writers(self, job: VideoJob, folder: Path, files: ExitStack) -> list[tables.Writer]:
        bundle = self.predictor.bundle
        writers = [
            tables.predictions_writer(folder / PREDICTIONS_FILE, job.name, bundle.classes),
            tables.segments_writer(folder / SEGMENTS_FILE, job.name, bundle.classes),
        ]
        if self.ava:
            ids = class_ids(bundle.ids)
            write_label_map(folder / LABEL_MAP, ids)
            writers.append(tables.ava_writer(folder / AVA, job.name, list(ids.values()), self.time_offset))
        actions = bundle.classes if bundle.model else []
        if self.render:
            writers.append(video_writer(folder / Path(RENDERED).name, job.media, actions))
        if self.cvat:
            multi_label = bundle.model is None or bundle.model.card.multi_label
            writers.append(cvat_writer(folder / Path(CVAT).name, job.media, actions, multi_label))
        return [files.enter_context(writer) for writer in writers]


# JOINED: From the videos that a user names to a job for each.

log = logging.getLogger(__name__)


def make_video_jobs(videos: Sequence[StoragePath], out: StoragePath) -> list[VideoJob]:
    """Named by their paths from the folder that they share, without extensions unless two would then be alike."""
    places = {_path_of(file): file for video in videos for file in _files_in(video, out) or [video]}
    shared = os.path.commonpath([path.parent for path in places])
    full = {printable_name(path.relative_to(shared).as_posix()): path for path in places}
    bare = {canonical_name(name): path for name, path in full.items()}
    return [
        VideoJob(name, Media(path), stored_at=place if isinstance(place := places[path], RemotePath) else None)
        for name, path in (bare if len(bare) == len(full) else full).items()
    ]


def match_jobs_to_dataset(jobs: list[VideoJob], folder: Path, with_people: bool) -> list[VideoJob]:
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


def _same_video(job: VideoJob, media: Mapping[str, Media], by_size: Mapping[int | None, list[str]]) -> str | None:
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


def _path_of(place: StoragePath) -> Path:
    """What names and rescoring rules go by. A link keeps its own name."""
    return Path(os.path.abspath(place)) if isinstance(place, Path) else Path("/", str(place))  # noqa: PTH100


def _files_in(folder: StoragePath, out: StoragePath) -> list[StoragePath]:
    """Its videos. Any other file is named, unless it is hidden or is what an earlier run wrote."""
    top, results = _path_of(folder), _path_of(out).resolve()
    everything: Iterator[StoragePath] = folder.rglob("*") if isinstance(folder, Path) else folder.files()
    files = {_path_of(place): place for place in everything}
    videos, others = [], []
    for path in sorted(files):
        is_hidden = any(part.startswith(".") for part in path.relative_to(top).parts)
        if is_hidden or any(path.resolve().is_relative_to(results / name) for name in RESULTS):
            continue
        if path.suffix.lower() in VIDEO_EXTENSIONS:
            videos.append(files[path])
        elif not path.is_dir() or path.is_symlink():
            others.append(printable_name(path.relative_to(top).as_posix()))
    if videos and others:
        _name_left_out(folder, others)
    return videos


def _name_left_out(folder: StoragePath, names: list[str]) -> None:
    """By extension, so that thousands of pictures do not hide one recording."""
    by_suffix = defaultdict(list)
    for name in names:
        by_suffix[Path(name).suffix.lower()].append(name)
    log.warning("Left out of %s, for lack of a video's extension. To read one, give its own path:", folder)
    for alike in by_suffix.values():
        more = f" and {len(alike) - MAX_ROWS_SHOWN:,} more" if len(alike) > MAX_ROWS_SHOWN else ""
        log.warning("  %s%s", ", ".join(alike[:MAX_ROWS_SHOWN]), more)
