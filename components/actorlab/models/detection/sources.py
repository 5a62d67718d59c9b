"""Where a member's boxes come from: a model, a file, or the dataset itself."""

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

SAME_MOMENT = 0.001  # files often round their times to milliseconds


class ProposalSource(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever its boxes on the same data may."""

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        """On one in `every` of the dataset's keyframes."""


@dataclass(frozen=True)
class ModelSource:
    """Each video's detections stay in the folder `kept`, so only new videos cost anything."""

    name: str
    model: Path | str  # a folder or a file, or a name on the hub
    short_side: int | None
    kept: StoragePath
    spread: Executor = map

    @cached_property
    def detector(self) -> PersonDetector:
        return load_detector(self.model, self.short_side)

    @property
    def identity(self) -> str:
        return fingerprint(content_hash(self.model) if isinstance(self.model, Path) else self.model, self.short_side)

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        identity, jobs = self.identity, {}
        for video, column in dataset.subsample(every).keyframes.groupby("video").seconds:
            result = self.kept / f"{fingerprint(entries[video].name, identity, column.tolist())}.parquet"
            jobs[video] = _Job(entries[video], column.to_numpy(), result)
        done = existing_paths(job.result for job in jobs.values())
        if waiting := [job for job in jobs.values() if job.result not in done]:
            model = share_with_nodes(self.model, self.kept) if isinstance(self.model, Path) else self.model
            keyframes = sum(len(job.seconds) for job in waiting)
            with progress_bar(f"Finding people with {self.name}", keyframes, "keyframe") as bar:
                for count in self.spread(_Detection(model, self.short_side), waiting):
                    bar.update(count)
        tables = map_in_threads(lambda video: jobs[video].read().assign(video=video), jobs)
        return pd.concat(tables, ignore_index=True)[["video", *DETECTION_COLUMNS]]


class _Job(NamedTuple):
    entry: StoragePath
    seconds: np.ndarray
    result: StoragePath

    def read(self) -> pd.DataFrame:
        with cached_copy(self.result) as path:
            return pd.read_parquet(path)


@dataclass(frozen=True)
class _Detection:
    model: StoragePath | str
    short_side: int | None

    @cached_property
    def detector(self) -> PersonDetector:
        if isinstance(self.model, str):
            return load_detector(self.model, self.short_side)
        with cached_copy(self.model) as path:
            return load_detector(path, self.short_side)

    def size(self, job: _Job) -> int:
        return len(job.seconds)

    def reads(self, job: _Job) -> tuple[StoragePath, ...]:
        return entry_files(job.entry)

    def __call__(self, job: _Job) -> int:
        with staged_write(job.result) as draft:
            detections_table(job.seconds, self.detector.detect(open_stored(job.entry), job.seconds)).to_parquet(draft)
        return self.size(job)


@dataclass(frozen=True)
class FileSource:
    path: Path

    @property
    def identity(self) -> str:
        return content_hash(self.path)

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        keyframes = dataset.keyframes.assign(moment=dataset.keyframes.seconds).sort_values("moment")
        rows = self._rows.astype({"video": keyframes.video.dtype})
        rows = pd.merge_asof(rows, keyframes, "moment", by="video", tolerance=SAME_MOMENT, direction="nearest")
        rows = rows.dropna(subset="seconds")
        if never_run := sorted(set(keyframes.video) - set(rows.video.unique())):
            raise UserError(
                f"{self.path} has no row on a keyframe of {len(never_run)} videos, such as {never_run[0]}. Name videos "
                "and times as the dataset does. Where nobody was found, write a row of `video,seconds` alone."
            )
        return dataset.subsample(every).keyframes.merge(rows[rows.score > 0], on=KEYFRAME)[
            ["video", *DETECTION_COLUMNS]
        ]

    @cached_property
    def _rows(self) -> pd.DataFrame:
        rows, problems = read_proposals(self.path)
        boxes = rows[rows.has_box]
        shape = measure_boxes(boxes)
        for sound, cause, fix in (
            (
                shape["max_coordinate"] <= MAX_COORDINATE,
                "A box is not in fractions",
                "divide by the picture's width and height.",
            ),
            (shape["min_side"] >= 0, "A box is inverted", "write x1, y1, x2, y2."),
            (boxes.score.between(0, 1), "A score is missing, or not between 0 and 1", "give each box a probability."),
        ):
            problems += problems_at(self.path, boxes[~sound], [*KEYFRAME, *BOX, "score"], cause, fix)
        raise_if_problems(problems, f"{self.path} cannot be read as a detector's boxes.")
        rows = rows.assign(score=rows.score.where(rows.has_box))[["video", *DETECTION_COLUMNS]]
        return rows.rename(columns={"seconds": "moment"}).dropna(subset="moment").sort_values("moment", kind="stable")


class ImportedSource:
    identity = "imported"

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        if never_run := sorted(set(dataset.videos.video) - set(dataset.proposals.video.unique())):
            raise UserError(f"No proposals were imported for {', '.join(never_run)}. Import them with --proposals.")
        return dataset.subsample(every).proposals


class GroundTruthSource:
    identity = "truth"

    def boxes(self, dataset: Dataset, every: int, entries: Mapping[str, StoragePath]) -> pd.DataFrame:
        return ground_truth_boxes(dataset.subsample(every))


def ground_truth_boxes(dataset: Dataset) -> pd.DataFrame:
    return dataset.boxes[[*KEYFRAME, *BOX]].assign(score=1.0)
