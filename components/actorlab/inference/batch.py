"""Batch prediction of many videos into one folder of files.

`make_video_jobs` turns the paths that a user gives into jobs. `BatchPredictor` writes each job's output as a separate
part, so that one bad video does not spoil the others, and then merges the parts.
"""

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
from actorlab.inference.predictions import PREDICTION_COLUMNS, SEGMENT_COLUMNS
from actorlab.inference.predictor import Predictor, describe_gap, name_for_rules, validate_boxes
from actorlab.inference.writers import (
    Writer,
    ava_writer,
    cvat_writer,
    predictions_writer,
    segments_writer,
    video_writer,
)
from actorlab.video.media import VIDEO_EXTENSIONS, Media, UnreadableVideo, printable_name
from actorlab.video.store import ensure_stored
from actorlab.video.timeline import Gap

PREDICTIONS_FILE, SEGMENTS_FILE, AVA_FILE, LABEL_MAP_FILE = "predictions.csv", "segments.csv", "ava.csv", "labels.pbtxt"
RENDERED_FILE, CVAT_FILE = "rendered/{}.mp4", "cvat/{}.xml"
OUTPUT_NAMES = PREDICTIONS_FILE, SEGMENTS_FILE, AVA_FILE, LABEL_MAP_FILE, Path(RENDERED_FILE).parent

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchPredictor:
    """Runs a model on a list of jobs. It is pickled to each worker, and loads its model there."""

    model: StoragePath
    jobs: Sequence[VideoJob]
    parts: StoragePath  # the folder for each job's own output
    interval: float = 1.0
    stored: bool = False  # read the videos through a clip store
    store: Path | None = None  # that clip store; with None, each video gets a temporary one
    render: bool = False
    cvat: bool = False
    ava: bool = False
    time_offset: float = 0

    @cached_property
    def predictor(self) -> Predictor:
        """The model, loaded on first use."""
        with cached_copy(self.model) as folder:
            return Predictor(folder)

    def uploaded_to(self, scratch: RemotePath) -> BatchPredictor:
        """Upload the model and local videos to `scratch`, and return a copy for nodes that do not share this disk."""

        def upload(job: VideoJob) -> VideoJob:
            is_here = job.stored_at is None and job.media.path.exists()
            return replace(job, stored_at=share_with_nodes(job.media.path, scratch)) if is_here else job

        assert isinstance(self.model, Path)
        jobs = map_in_threads(upload, self.jobs)
        return replace(
            self, model=share_with_nodes(self.model, scratch), jobs=jobs, parts=scratch / "parts", store=None
        )

    def run(self, number: int, on_progress: Callable[[float], object] = lambda seconds: None) -> VideoResult:
        """Predict job `number` and write its part, calling `on_progress` with the time of each keyframe.

        A failure that concerns only this video is returned, not raised.
        """
        job, predictor, gaps = self.jobs[number], self.predictor, list[Gap]()
        try:
            with job.opened() as video, staged_write(self.parts / str(number)) as folder, ExitStack() as files:
                folder.mkdir()
                writers = self._writers(replace(job, media=video), folder, files)
                if self.stored:
                    store = self.store or files.enter_context(scratch_folder())
                    entry = ensure_stored(video, store, predictor.bundle.store)
                    video = replace(video, path=entry, start=video.start or 0)
                arguments = self.interval, job.boxes, job.keyframes, job.name_for_rules
                for prediction in predictor.stream(video, *arguments, on_gap=gaps.append):
                    for write in writers:
                        write(prediction)
                    on_progress(prediction.seconds)
        except UnreadableVideo as error:
            return VideoResult(error.reason)
        except UserError, OSError:  # the options, the model or the disk are at fault, so every video would fail
            raise
        except Exception as error:
            return VideoResult(f"predicting it failed with {error!r}")
        return VideoResult(notes="\n".join(describe_gap(job.address, gap) for gap in gaps))

    def merge_parts(self, numbers: Sequence[int], out: StoragePath) -> None:
        """Merge the parts of these jobs into the output files in `out`."""
        headers: dict[str, list[str]] = {PREDICTIONS_FILE: PREDICTION_COLUMNS, SEGMENTS_FILE: SEGMENT_COLUMNS} | (
            {AVA_FILE: []} if self.ava else {}
        )
        with ExitStack() as drafts:
            files = {
                name: drafts.enter_context(drafts.enter_context(staged_write(out / name)).open("wb"))
                for name in headers
            }
            for name, header in headers.items():
                files[name].write(",".join(header).encode() + b"\n" if header else b"")
            for number in numbers:
                once = {LABEL_MAP_FILE: out / LABEL_MAP_FILE} if self.ava and number == numbers[0] else {}
                with fresh_copy(self.parts / str(number)) as part:
                    for name, file in files.items():
                        with (part / name).open("rb") as rows:
                            shutil.copyfileobj(rows, file)
                    for pattern, location in {**once, **self.video_outputs(self.jobs[number], out)}.items():
                        with staged_write(location) as draft:
                            shutil.move(part / Path(pattern).name, draft)

    def video_outputs(self, job: VideoJob, out: StoragePath) -> Mapping[str, StoragePath]:
        """Return the paths in `out` of the files that belong to this job alone, by their name patterns."""
        wanted = [RENDERED_FILE] * self.render + [CVAT_FILE] * self.cvat
        return {pattern: out / pattern.format(job.name) for pattern in wanted}

    def _writers(self, job: VideoJob, folder: Path, files: ExitStack) -> list[Writer]:
        bundle = self.predictor.bundle
        writers = [
            predictions_writer(folder / PREDICTIONS_FILE, job.name, bundle.classes),
            segments_writer(folder / SEGMENTS_FILE, job.name, bundle.classes),
        ]
        if self.ava:
            ids = class_ids(bundle.ids)
            write_label_map(folder / LABEL_MAP_FILE, ids)
            writers.append(ava_writer(folder / AVA_FILE, job.name, list(ids.values()), self.time_offset))
        actions = bundle.classes if bundle.model else []
        if self.render:
            writers.append(video_writer(folder / Path(RENDERED_FILE).name, job.media, actions))
        if self.cvat:
            multi_label = bundle.model is None or bundle.model.card.multi_label
            writers.append(cvat_writer(folder / Path(CVAT_FILE).name, job.media, actions, multi_label))
        return [files.enter_context(writer) for writer in writers]


@dataclass(frozen=True)
class VideoJob:
    """One video to predict, with its name in the output, and optionally the keyframes and boxes to use."""

    name: str
    media: Media
    keyframes: np.ndarray | None = None
    boxes: pd.DataFrame | None = None
    stored_at: StoragePath | None = None  # where to download it from, if its file is not on this disk

    @property
    def address(self) -> str:
        """The video's path or URL, for messages."""
        return printable_name(str(self.stored_at or self.media.path))

    @contextmanager
    def opened(self) -> Iterator[Media]:
        """Yield the video as a local `Media`, downloading it first if it is remote."""
        if self.stored_at and not self.stored_at.exists():
            raise UnreadableVideo(self.media.path, "there is no such file")
        with fresh_copy(self.stored_at or self.media.path) as path:
            yield replace(self.media, path=path)

    @property
    def name_for_rules(self) -> str:
        """The name by which rescoring rules match the video.

        It is `name` only if that came from a dataset. Otherwise `name` depends on which other videos were given.
        """
        return name_for_rules(self.media.path) if self.keyframes is None else self.name


class VideoResult(NamedTuple):
    """The outcome of one `VideoJob`."""

    fault: str = ""  # why the video has no predictions, or empty if it has
    notes: str = ""  # a line for each gap that was left out


def make_video_jobs(videos: Sequence[StoragePath], out: StoragePath) -> list[VideoJob]:
    """Make a job for each video, and for each video under a folder, leaving out earlier results in `out`.

    A job is named by its path from the videos' common folder. Extensions are dropped unless two names would clash.
    """
    locations = {_path_of(file): file for video in videos for file in _videos_in(video, out) or [video]}
    shared = os.path.commonpath([path.parent for path in locations])
    full = {printable_name(path.relative_to(shared).as_posix()): path for path in locations}
    bare = {canonical_name(name): path for name, path in full.items()}
    return [
        VideoJob(name, Media(path), stored_at=location if isinstance(location := locations[path], RemotePath) else None)
        for name, path in (bare if len(bare) == len(full) else full).items()
    ]


def _videos_in(folder: StoragePath, out: StoragePath) -> list[StoragePath]:
    """List the videos under a folder, and warn of other files unless they are hidden or are earlier results."""
    top, results = _path_of(folder), _path_of(out).resolve()
    everything: Iterator[StoragePath] = folder.rglob("*") if isinstance(folder, Path) else folder.files()
    files = {_path_of(location): location for location in everything}
    videos, others = [], []
    for path in sorted(files):
        is_hidden = any(part.startswith(".") for part in path.relative_to(top).parts)
        if is_hidden or any(path.resolve().is_relative_to(results / name) for name in OUTPUT_NAMES):
            continue
        if path.suffix.lower() in VIDEO_EXTENSIONS:
            videos.append(files[path])
        elif not path.is_dir() or path.is_symlink():
            others.append(printable_name(path.relative_to(top).as_posix()))
    if videos and others:
        _warn_of_skipped_files(folder, others)
    return videos


def _warn_of_skipped_files(folder: StoragePath, names: list[str]) -> None:
    """List the skipped files by extension, so that thousands of images do not hide one recording."""
    by_suffix = defaultdict(list)
    for name in names:
        by_suffix[Path(name).suffix.lower()].append(name)
    log.warning("These files in %s were skipped, as they have no video extension. To read one, give its path:", folder)
    for group in by_suffix.values():
        more = f" and {len(group) - MAX_ROWS_SHOWN:,} more" if len(group) > MAX_ROWS_SHOWN else ""
        log.warning("  %s%s", ", ".join(group[:MAX_ROWS_SHOWN]), more)


def _path_of(location: StoragePath) -> Path:
    """Return the absolute path that names and rescoring rules are based on. A symbolic link keeps its own name."""
    return Path(os.path.abspath(location)) if isinstance(location, Path) else Path("/", str(location))  # noqa: PTH100


def match_jobs_to_dataset(jobs: list[VideoJob], folder: Path, with_people: bool) -> list[VideoJob]:
    """Give each job its name and keyframes from the dataset in `folder`, and its boxes too if `with_people` is set.

    `import` copies videos into a dataset, so a job that has the original file is matched by content.
    """
    dataset = Dataset.load(folder)
    media = dataset.media(folder)
    name_of = {one.path.resolve(): name for name, one in media.items()}
    by_size = defaultdict(list)
    if any(job.media.path.resolve() not in name_of for job in jobs):
        for name, one in media.items():
            by_size[_size(one)].append(name)
    names = [name_of.get(job.media.path.resolve()) or _find_copy(job, media, by_size) for job in jobs]
    named = {
        name: replace(job, name=name, media=replace(media[name], path=job.media.path.resolve()))
        for job, name in zip(jobs, names, strict=True)
        if name
    }
    if unknown := [job.address for job, name in zip(jobs, names, strict=True) if not name]:
        raise UserError(f"These are neither videos of {folder} nor copies of them: {', '.join(unknown)}.")
    keyframes, people = (table.groupby("video").indices for table in (dataset.keyframes, dataset.boxes))
    return [
        replace(
            job,
            keyframes=dataset.keyframes.seconds.to_numpy()[keyframes.get(name, [])],
            boxes=validate_boxes(dataset.boxes.iloc[people.get(name, [])]) if with_people else None,
        )
        for name, job in named.items()
    ]


def _find_copy(job: VideoJob, media: Mapping[str, Media], by_size: Mapping[int | None, list[str]]) -> str | None:
    """Return the name of the video with this job's content. Of several, take the one whose path ends most alike."""
    with job.opened() as given:
        if (size := _size(given)) is None:
            raise UnreadableVideo(given.path, "there is no such file")
        copies = [name for name in by_size.get(size, []) if _have_same_files(given, media[name])]
    similarity = {name: _common_suffix_length(job.media.path, media[name].path) for name in copies}
    best = [name for name in copies if similarity[name] == max(similarity.values())]
    if len(best) > 1:
        raise UserError(f"{job.address} is a copy of each of {', '.join(best)}. Give the dataset's own file.")
    return best[0] if best else None


def _common_suffix_length(one: Path, other: Path) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(one.parts[::-1], other.parts[::-1], strict=False))))


def _size(media: Media) -> int | None:
    return sum(file.stat().st_size for file in media.files()) if media.path.exists() else None


def _have_same_files(one: Media, other: Media) -> bool:
    ours, theirs = one.files(), other.files()
    return len(ours) == len(theirs) and all(
        filecmp.cmp(*pair, shallow=False) for pair in zip(ours, theirs, strict=True)
    )
