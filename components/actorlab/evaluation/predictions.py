"""A model's answers on one split, and how they score as a whole and in slices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field
from scipy import sparse

from actorlab.core.errors import UserError
from actorlab.core.section import Section
from actorlab.data.dataset import Dataset
from actorlab.data.geometry import area, ioa, iou, safe_divide
from actorlab.data.reading.label_maps import read_label_map
from actorlab.data.tables import BOX, keyframe_indices
from actorlab.evaluation.matching import Boxes, max_overlap, rows_by_group
from actorlab.evaluation.protocols import (
    PROTOCOLS,
    APMetrics,
    AreaRule,
    FrameProtocol,
    MatchResult,
    average_precision,
    best_threshold,
    match_frames,
)

# Context-Aware RCNN's bands: the largest share of the picture that a box may cover, and the most people on a keyframe.
SIZES = {"extra small": 0.0811, "small": 0.1711, "medium": 0.2924, "large": 0.472, "extra large": 1.0}
CROWDS = {"1": 1, "2 to 3": 3, "4 to 5": 5, "6 to 7": 7, "8 to 9": 9, "10 or more": np.inf}

Slices = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Predictions:
    truth: Dataset
    people: pd.DataFrame  # boxes on its keyframes, with their scores
    actions: np.ndarray  # (people, the truth's classes): the scores of their actions
    protocol: FrameProtocol

    @cached_property
    def metrics(self) -> APMetrics:
        return self._judged[0].metrics()

    @cached_property
    def matches(self) -> RankedMatches:
        (judgement, person_of, scores), truth = self._judged, self.truth
        video_of = pd.Index(truth.videos.video).get_indexer(self.people.video)
        rankings = {
            name: [Ranking(video_of[person_of[rows]], scores[rows], right) for rows, right in judgement.ranked(name)]
            for name in self.metrics.per_class
        }
        counts = pd.DataFrame(truth.action_matrix(), columns=truth.classes).groupby(truth.boxes.video.to_numpy()).sum()
        return RankedMatches(PROTOCOLS[self.protocol].area, rankings, counts.reindex(truth.videos.video, fill_value=0))

    def of_classes(self, names: Sequence[str]) -> Predictions:
        columns = [self.truth.classes.index(name) for name in names]
        return replace(self, truth=self.truth.of_classes(names), actions=self.actions[:, columns])

    def part(self, true: np.ndarray | slice, found: np.ndarray | slice) -> Predictions:
        """With these rows of the true boxes, and these of the people."""
        truth = replace(self.truth, boxes=self.truth.boxes[true])
        return replace(self, truth=truth, people=self.people[found], actions=self.actions[found])

    def by_size(self) -> Slices:
        """As in the paper, true and proposed boxes alike are divided by their own size."""
        true, found = (area(table[BOX].to_numpy(float).clip(0, 1)) for table in (self.truth.boxes, self.people))
        return self._slices(SIZES, true, found)

    def by_crowd(self) -> Slices:
        """By how many people the keyframe really has."""
        keyframes = self.truth.keyframes
        true, found = (keyframe_indices(keyframes, table).to_numpy() for table in (self.truth.boxes, self.people))
        counts = np.bincount(true, minlength=len(keyframes))
        return self._slices(CROWDS, counts[true], np.where(counts[found] > 0, counts[found], np.nan))

    def _slices(self, tops: dict[str, float], true: np.ndarray, found: np.ndarray) -> Slices:
        true, found = (np.searchsorted(list(tops.values()), values) for values in (true, found))
        parts = {name: self.part(true == band, found == band) for band, name in enumerate(tops)}
        return {
            name: {"people": len(part.truth.boxes), "map": part.metrics.map}
            for name, part in parts.items()
            if part.truth.action_matrix().any()
        }

    @cached_property
    def _judged(self) -> tuple[MatchResult, np.ndarray, np.ndarray]:
        """With each detection's person and score."""
        judgement, scored = match_people(self.truth, self.people, self.actions, self.protocol)
        return judgement, np.nonzero(scored)[0], self.actions[scored]


# JOINED: Frame-mAP of a model's scores on a dataset.


class EvaluateSettings(Section):
    protocol: FrameProtocol = Field(
        "ava-uncapped", description="The benchmark whose rules are used to compute frame-mAP."
    )
    classes: tuple[str, ...] | str | None = Field(
        None, description="The classes to score, as a list or the path of a label map. `null` scores all."
    )

    def scored_classes(self, known: list[str], root: Path) -> list[str]:
        wanted = self.classes or known
        if isinstance(wanted, str):
            if not (root / wanted).is_file():
                raise UserError(f"evaluate.classes is a list or a label map, but there is no file {root / wanted}.")
            wanted = list(read_label_map(root / wanted).names.values())
        if unknown := [name for name in wanted if name not in known]:
            raise UserError(f"evaluate.classes names {unknown}, but the dataset's classes are {known}.")
        return [name for name in known if name in wanted]


def frame_map(truth: Dataset, people: pd.DataFrame, scores: np.ndarray, protocol: FrameProtocol) -> APMetrics:
    """Score `people`, boxes on `truth`'s keyframes, whose actions have `scores` of (people, classes)."""
    return match_people(truth, people, scores, protocol)[0].metrics()


def match_people(
    truth: Dataset, people: pd.DataFrame, scores: np.ndarray, protocol: FrameProtocol
) -> tuple[MatchResult, np.ndarray]:
    """The detections are the cells of `scores` whose class is labelled on their keyframe. That mask comes second.

    A box in an ignore region, or on someone whose actions were not labelled, is never counted as wrong.
    """
    rules = PROTOCOLS[protocol]

    def located(table: pd.DataFrame) -> Boxes:
        boxes = Boxes.from_table(truth.keyframes, table)
        if not rules.inclusive_pixels:
            return boxes
        sizes = truth.videos.set_index("video").loc[table.video, ["width", "height"]]
        return replace(boxes, corners=boxes.corners * np.tile(sizes, 2))

    def instances(boxes: Boxes, chosen: np.ndarray) -> Boxes:
        rows, classes = np.nonzero(chosen)
        return Boxes(boxes.frames[rows], classes, boxes.corners[rows])

    found, scored = located(people), truth.labelled_matrix(people)
    excused = max_overlap(found, located(truth.ignored), ioa) > 0.5
    excused |= max_overlap(found, located(truth.boxes[truth.boxes.actions.isna()]), iou) >= 0.5
    true_boxes = instances(located(truth.boxes), truth.action_matrix())
    excused = np.repeat(excused, scored.sum(axis=1))
    return match_frames(true_boxes, instances(found, scored), scores[scored], truth.classes, rules, excused), scored


# JOINED: Which answers were right, by class and by video: all that curves, thresholds and intervals need.

DEFAULT_THRESHOLD = 0.5
RESAMPLES_PER_CHUNK = 50  # a common class of AVA has 45,000 right answers, each with a number for every weighting


class Ranking(NamedTuple):
    """The answers of one class that count, best first."""

    videos: np.ndarray  # as rows of `RankedMatches.truths`
    scores: np.ndarray
    right: np.ndarray


@dataclass(frozen=True)
class RankedMatches:
    rule: AreaRule
    rankings: dict[str, list[Ranking]]  # of each class that has a true box, at each of the protocol's overlaps
    truths: pd.DataFrame  # how many true boxes each video has of each class

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Recall and precision after each right answer, at the protocol's first overlap."""
        kept = np.flatnonzero(self.rankings[name][0].right) + 1
        found = np.arange(1, len(kept) + 1)
        return found / self.truths[name].sum(), found / kept

    def thresholds(self) -> dict[str, float]:
        """The score above which each class has its best F1. A class that was never found has none."""
        fitted = {
            name: best_threshold(first.scores, first.right, self.truths[name].sum())
            for name, (first, *_) in self.rankings.items()
        }
        return {name: threshold for name, threshold in fitted.items() if threshold is not None}

    def by_video(self) -> pd.Series:
        """Each video's mean AP over the classes that occur in it, if any does."""
        table = np.zeros((len(self.truths), len(self.rankings)))
        for column, (name, rankings) in zip(table.T, self.rankings.items(), strict=True):
            counts = self.truths[name].to_numpy()
            for ranking in rankings:
                rows = rows_by_group(ranking.videos, len(counts))
                for video in np.flatnonzero(counts):
                    column[video] += average_precision(self.rule, ranking.right[rows[video]], counts[video])
            column /= len(rankings)
        return (table.sum(axis=1) / (self.truths > 0).sum(axis=1)).dropna()

    def reweighted(self, weights: np.ndarray) -> pd.DataFrame:
        """(weightings, classes): AP when each video counts as often as `weights`, of (videos, weightings), says.

        It is NaN where no video of a class counts.
        """
        columns = {}
        for name, rankings in self.rankings.items():
            area = np.mean([self._areas(ranking, weights) for ranking in rankings], axis=0)
            truths = self.truths[name].to_numpy() @ weights
            columns[name] = np.where(truths > 0, safe_divide(area, truths), np.nan)
        return pd.DataFrame(columns)

    def _areas(self, ranking: Ranking, weights: np.ndarray) -> np.ndarray:
        """Wrong answers matter only by how many each video has between two right ones, so nothing is ranked again."""
        hits = ranking.videos[ranking.right]
        next_hit = ranking.right.cumsum() - ranking.right
        between = sparse.csr_array((np.ones(len(next_hit)), (next_hit, ranking.videos)), (len(hits) + 1, len(weights)))
        parts = np.array_split(weights, 1 + weights.shape[1] // RESAMPLES_PER_CHUNK, axis=1)
        return np.concatenate([self.rule(part[hits], (between[:-1] @ part).cumsum(axis=0)) for part in parts])
