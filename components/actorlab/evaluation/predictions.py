"""A model's predictions on one split, and their frame-mAP overall, by slice and by video."""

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

DEFAULT_THRESHOLD = 0.5  # for a class whose score threshold was not fitted
RESAMPLES_PER_CHUNK = 50  # a common class of AVA has 45,000 true positives, each with a weight in every resample
# The upper edges of Context-Aware RCNN's slices: a box's fraction of the image area, and the people on a keyframe.
SIZES = {"extra small": 0.0811, "small": 0.1711, "medium": 0.2924, "large": 0.472, "extra large": 1.0}
CROWDS = {"1": 1, "2 to 3": 3, "4 to 5": 5, "6 to 7": 7, "8 to 9": 9, "10 or more": np.inf}

Slices = dict[str, dict[str, float]]


class EvaluateSettings(Section):
    """The `evaluate` section: which protocol and classes are scored."""

    protocol: FrameProtocol = Field(
        "ava-uncapped", description="The benchmark whose rules are used to compute frame-mAP."
    )
    classes: tuple[str, ...] | str | None = Field(
        None, description="The classes to score, as a list or the path of a label map. `null` scores all."
    )

    def scored_classes(self, known: list[str], root: Path) -> list[str]:
        """Return those of the `known` classes that are scored. A label map's path is relative to `root`."""
        wanted = self.classes or known
        if isinstance(wanted, str):
            if not (root / wanted).is_file():
                raise UserError(
                    f"evaluate.classes must be a list or a label map, but there is no file {root / wanted}."
                )
            wanted = list(read_label_map(root / wanted).names.values())
        if unknown := [name for name in wanted if name not in known]:
            raise UserError(f"evaluate.classes names {unknown}, but the dataset's classes are {known}.")
        return [name for name in known if name in wanted]


@dataclass(frozen=True)
class Predictions:
    """A model's action scores for the proposed people of a split, with the ground truth that they are scored on."""

    truth: Dataset
    people: pd.DataFrame  # the proposed boxes on its keyframes, with their scores
    actions: np.ndarray  # (people, truth.classes): each box's score for each action
    protocol: FrameProtocol

    @cached_property
    def metrics(self) -> APMetrics:
        """The AP of each class, and their mean."""
        return self._matched[0].metrics()

    @cached_property
    def matches(self) -> RankedMatches:
        """The ranked true and false positives, for curves, thresholds and the bootstrap."""
        (result, person_of, scores), truth = self._matched, self.truth
        video_of = pd.Index(truth.videos.video).get_indexer(self.people.video)
        rankings = {
            name: [Ranking(video_of[person_of[rows]], scores[rows], is_tp) for rows, is_tp in result.ranked(name)]
            for name in self.metrics.per_class
        }
        counts = pd.DataFrame(truth.action_matrix(), columns=truth.classes).groupby(truth.boxes.video.to_numpy()).sum()
        return RankedMatches(PROTOCOLS[self.protocol].area, rankings, counts.reindex(truth.videos.video, fill_value=0))

    def of_classes(self, names: Sequence[str]) -> Predictions:
        """Return these predictions and their ground truth for the named classes only."""
        columns = [self.truth.classes.index(name) for name in names]
        return replace(self, truth=self.truth.of_classes(names), actions=self.actions[:, columns])

    def subset(self, true: np.ndarray | slice, predicted: np.ndarray | slice) -> Predictions:
        """Keep the rows `true` of the true boxes and the rows `predicted` of the proposed people."""
        truth = replace(self.truth, boxes=self.truth.boxes[true])
        return replace(self, truth=truth, people=self.people[predicted], actions=self.actions[predicted])

    def by_size(self) -> Slices:
        """Return mAP by box size. As in the paper, true and proposed boxes are each sliced by their own size."""
        true, predicted = (area(table[BOX].to_numpy(float).clip(0, 1)) for table in (self.truth.boxes, self.people))
        return self._slices(SIZES, true, predicted)

    def by_crowd(self) -> Slices:
        """Return mAP by the true number of people on the keyframe."""
        keyframes = self.truth.keyframes
        true, predicted = (keyframe_indices(keyframes, table).to_numpy() for table in (self.truth.boxes, self.people))
        counts = np.bincount(true, minlength=len(keyframes))
        return self._slices(CROWDS, counts[true], np.where(counts[predicted] > 0, counts[predicted], np.nan))

    def _slices(self, upper_edges: dict[str, float], true: np.ndarray, predicted: np.ndarray) -> Slices:
        true, predicted = (np.searchsorted(list(upper_edges.values()), values) for values in (true, predicted))
        parts = {name: self.subset(true == band, predicted == band) for band, name in enumerate(upper_edges)}
        return {
            name: {"people": len(part.truth.boxes), "map": part.metrics.map}
            for name, part in parts.items()
            if part.truth.action_matrix().any()
        }

    @cached_property
    def _matched(self) -> tuple[MatchResult, np.ndarray, np.ndarray]:
        """The match result, with each detection's row in `people` and its score."""
        result, scored = match_people(self.truth, self.people, self.actions, self.protocol)
        return result, np.nonzero(scored)[0], self.actions[scored]


def frame_map(truth: Dataset, people: pd.DataFrame, scores: np.ndarray, protocol: FrameProtocol) -> APMetrics:
    """Compute frame-mAP for `people`, which are boxes on `truth`'s keyframes with `scores` of (people, classes)."""
    return match_people(truth, people, scores, protocol)[0].metrics()


def match_people(
    truth: Dataset, people: pd.DataFrame, scores: np.ndarray, protocol: FrameProtocol
) -> tuple[MatchResult, np.ndarray]:
    """Match action scores of (people, classes) to the ground truth. Also return the mask of those that are scored.

    A score is a detection if its class is labelled on its keyframe. A box in an ignore region, or on someone whose
    actions were not labelled, is never a false positive.
    """
    rules = PROTOCOLS[protocol]

    def boxes_of(table: pd.DataFrame) -> Boxes:
        boxes = Boxes.from_table(truth.keyframes, table)
        if not rules.inclusive_pixels:
            return boxes
        sizes = truth.videos.set_index("video").loc[table.video, ["width", "height"]]
        return replace(boxes, corners=boxes.corners * np.tile(sizes, 2))

    def instances(boxes: Boxes, chosen: np.ndarray) -> Boxes:
        rows, classes = np.nonzero(chosen)
        return Boxes(boxes.frames[rows], classes, boxes.corners[rows])

    predicted, scored = boxes_of(people), truth.labelled_matrix(people)
    ignorable = max_overlap(predicted, boxes_of(truth.ignored), ioa) > 0.5
    ignorable |= max_overlap(predicted, boxes_of(truth.boxes[truth.boxes.actions.isna()]), iou) >= 0.5
    true_boxes = instances(boxes_of(truth.boxes), truth.action_matrix())
    ignorable = np.repeat(ignorable, scored.sum(axis=1))
    return match_frames(
        true_boxes, instances(predicted, scored), scores[scored], truth.classes, rules, ignorable
    ), scored


class Ranking(NamedTuple):
    """One class's detections that count, best first."""

    videos: np.ndarray  # as rows of `RankedMatches.true_counts`
    scores: np.ndarray
    is_tp: np.ndarray


@dataclass(frozen=True)
class RankedMatches:
    """True and false positives by class and video, from which AP is computed again without matching again."""

    rule: AreaRule
    rankings: dict[str, list[Ranking]]  # for each class that has a true box, one for each IoU threshold
    true_counts: pd.DataFrame  # (videos, classes): the number of true boxes

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a class's recall and precision after each true positive, at the first IoU threshold."""
        kept = np.flatnonzero(self.rankings[name][0].is_tp) + 1
        hits = np.arange(1, len(kept) + 1)
        return hits / self.true_counts[name].sum(), hits / kept

    def thresholds(self) -> dict[str, float]:
        """Return each class's score threshold with the best F1. A class with no true positive has none."""
        fitted = {
            name: best_threshold(first.scores, first.is_tp, self.true_counts[name].sum())
            for name, (first, *_) in self.rankings.items()
        }
        return {name: threshold for name, threshold in fitted.items() if threshold is not None}

    def by_video(self) -> pd.Series:
        """Return each video's mAP over the classes that occur in it. Videos with none are left out."""
        table = np.zeros((len(self.true_counts), len(self.rankings)))
        for column, (name, rankings) in zip(table.T, self.rankings.items(), strict=True):
            counts = self.true_counts[name].to_numpy()
            for ranking in rankings:
                rows = rows_by_group(ranking.videos, len(counts))
                for video in np.flatnonzero(counts):
                    column[video] += average_precision(self.rule, ranking.is_tp[rows[video]], counts[video])
            column /= len(rankings)
        return (table.sum(axis=1) / (self.true_counts > 0).sum(axis=1)).dropna()

    def reweighted(self, weights: np.ndarray) -> pd.DataFrame:
        """Return the AP of (resamples, classes) when videos count as often as `weights`, of (videos, resamples), says.

        It is NaN where a resample has no video of the class.
        """
        columns = {}
        for name, rankings in self.rankings.items():
            area = np.mean([self._areas(ranking, weights) for ranking in rankings], axis=0)
            counts = self.true_counts[name].to_numpy() @ weights
            columns[name] = np.where(counts > 0, safe_divide(area, counts), np.nan)
        return pd.DataFrame(columns)

    def _areas(self, ranking: Ranking, weights: np.ndarray) -> np.ndarray:
        """Count each video's false positives between successive true positives, so that nothing is sorted again."""
        hits = ranking.videos[ranking.is_tp]
        next_hit = ranking.is_tp.cumsum() - ranking.is_tp
        between = sparse.csr_array((np.ones(len(next_hit)), (next_hit, ranking.videos)), (len(hits) + 1, len(weights)))
        parts = np.array_split(weights, 1 + weights.shape[1] // RESAMPLES_PER_CHUNK, axis=1)
        return np.concatenate([self.rule(part[hits], (between[:-1] @ part).cumsum(axis=0)) for part in parts])
