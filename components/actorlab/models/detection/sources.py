"""The sources of proposals: a detector, another tool's file, the dataset's imported proposals, or its labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from actorlab.core.artifacts import content_hash
from actorlab.core.errors import UserError, raise_if_problems
from actorlab.core.executor import Executor
from actorlab.core.paths import (
    StoragePath,
    cached_copy,
    existing_paths,
    map_in_threads,
    share_with_nodes,
    staged_write,
)
from actorlab.core.progress import progress_bar
from actorlab.core.section import fingerprint
from actorlab.data.dataset import Dataset
from actorlab.data.geometry import MAX_COORDINATE, measure_boxes
from actorlab.data.importers.ava import read_proposals
from actorlab.data.reading.text_table import problems_at
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.models.detection.detector import DETECTION_COLUMNS, PersonDetector, detections_table, load_detector
from actorlab.video.store import entry_files, open_stored

KEYFRAME_MATCH_SECONDS = 0.001  # files often round their times to milliseconds


class ProposalSource(Protocol):
    """Anything that gives scored person boxes on a dataset's keyframes."""

    @property
    def identity(self) -> str:
        """A hash that changes whenever the source's boxes on the same data may change."""

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        """Return a table of video, seconds, box and score, for one in `every` of the dataset's keyframes."""


@dataclass(frozen=True)
class ModelSource:
    """Boxes from a detector. Each video's detections are cached in `cache_dir`, so only new videos are processed."""

    name: str
    model: Path | str  # a folder or a file, or a name on the hub
    short_side: int | None
    cache_dir: StoragePath
    executor: Executor = map

    @cached_property
    def detector(self) -> PersonDetector:
        """The detector, loaded in this process on first use."""
        return load_detector(self.model, self.short_side)

    @property
    def identity(self) -> str:
        """A hash of the model's contents, or of its name on the hub, and of the input size."""
        return fingerprint(content_hash(self.model) if isinstance(self.model, Path) else self.model, self.short_side)

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        """Run the detector on the videos that are not cached yet, and return the detections of all videos."""
        identity, jobs = self.identity, {}
        for video, column in dataset.subsample(every).keyframes.groupby("video").seconds:
            result = self.cache_dir / f"{fingerprint(entries[video].name, identity, column.tolist())}.parquet"
            jobs[video] = _DetectionJob(entries[video], column.to_numpy(), result)
        done = existing_paths(job.result for job in jobs.values())
        if pending := [job for job in jobs.values() if job.result not in done]:
            model = share_with_nodes(self.model, self.cache_dir) if isinstance(self.model, Path) else self.model
            keyframes = sum(len(job.seconds) for job in pending)
            with progress_bar(f"Finding people with {self.name}", keyframes, "keyframe") as bar:
                for count in self.executor(_DetectionWork(model, self.short_side), pending):
                    bar.update(count)
        tables = map_in_threads(lambda video: jobs[video].read().assign(video=video), jobs)
        return pd.concat(tables, ignore_index=True)[["video", *DETECTION_COLUMNS]]


class _DetectionJob(NamedTuple):
    """One video's keyframes, and the file that caches their detections."""

    entry: StoragePath
    seconds: np.ndarray
    result: StoragePath

    def read(self) -> pd.DataFrame:
        with cached_copy(self.result) as path:
            return pd.read_parquet(path)


@dataclass(frozen=True)
class _DetectionWork:
    """The work that the executor runs for each job. Each process loads the detector once."""

    model: StoragePath | str
    short_side: int | None

    @cached_property
    def detector(self) -> PersonDetector:
        if isinstance(self.model, str):
            return load_detector(self.model, self.short_side)
        with cached_copy(self.model) as path:
            return load_detector(path, self.short_side)

    def size(self, job: _DetectionJob) -> int:
        return len(job.seconds)

    def reads(self, job: _DetectionJob) -> tuple[StoragePath, ...]:
        return entry_files(job.entry)

    def __call__(self, job: _DetectionJob) -> int:
        with staged_write(job.result) as staged:
            detections_table(job.seconds, self.detector.detect(open_stored(job.entry), job.seconds)).to_parquet(staged)
        return self.size(job)


@dataclass(frozen=True)
class FileSource:
    """Boxes from another tool's file, as AVA's CSV or MMAction2's pickle."""

    path: Path

    @property
    def identity(self) -> str:
        """A hash of the file's contents."""
        return content_hash(self.path)

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        """Match the file's rows to the dataset's keyframes. Every video must have at least one row."""
        keyframes = dataset.keyframes.assign(time=dataset.keyframes.seconds).sort_values("time")
        rows = self._rows.astype({"video": keyframes.video.dtype})
        rows = pd.merge_asof(rows, keyframes, "time", by="video", tolerance=KEYFRAME_MATCH_SECONDS, direction="nearest")
        rows = rows.dropna(subset="seconds")
        if missing := sorted(set(keyframes.video) - set(rows.video.unique())):
            raise UserError(
                f"{self.path} has no row on a keyframe of {len(missing)} videos, such as {missing[0]}. Name videos "
                "and times as the dataset does. Where nobody was found, write a row of `video,seconds` alone."
            )
        people = dataset.subsample(every).keyframes.merge(rows[rows.score > 0], on=KEYFRAME)
        return people[["video", *DETECTION_COLUMNS]]

    @cached_property
    def _rows(self) -> pd.DataFrame:
        rows, problems = read_proposals(self.path)
        boxes = rows[rows.has_box]
        shape = measure_boxes(boxes)
        for valid, cause, fix in (
            (
                shape["max_coordinate"] <= MAX_COORDINATE,
                "A box is not in fractions",
                "divide by the picture's width and height.",
            ),
            (shape["min_side"] >= 0, "A box is inverted", "write x1, y1, x2, y2."),
            (boxes.score.between(0, 1), "A score is missing, or not between 0 and 1", "give each box a probability."),
        ):
            problems += problems_at(self.path, boxes[~valid], [*KEYFRAME, *BOX, "score"], cause, fix)
        raise_if_problems(problems, f"{self.path} cannot be read as a detector's boxes.")
        rows = rows.assign(score=rows.score.where(rows.has_box))[["video", *DETECTION_COLUMNS]]
        return rows.rename(columns={"seconds": "time"}).dropna(subset="time").sort_values("time", kind="stable")


class ImportedSource:
    """The proposals that were imported with the dataset."""

    identity = "imported"

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        """Return the imported proposals. Every video must have some."""
        if missing := sorted(set(dataset.videos.video) - set(dataset.proposals.video.unique())):
            raise UserError(f"No proposals were imported for {', '.join(missing)}. Import them with --proposals.")
        return dataset.subsample(every).proposals


class GroundTruthSource:
    """The labelled boxes, used as proposals."""

    identity = "truth"

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        """Return the labelled boxes, each with a score of 1."""
        return ground_truth_boxes(dataset.subsample(every))


def ground_truth_boxes(dataset: Dataset) -> pd.DataFrame:
    """Return the dataset's labelled boxes as a table of proposals, each with a score of 1."""
    return dataset.boxes[[*KEYFRAME, *BOX]].assign(score=1.0)
