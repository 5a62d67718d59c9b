"""A person detector's metrics by CrowdHuman's rules, as CrowdDet computes them.

They are AP, the log-average miss rate (mMR) and the Jaccard index (JI), with recall by occlusion and by height.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from actorlab.data.dataset import Dataset
from actorlab.data.geometry import ioa, iou
from actorlab.evaluation.matching import (
    Boxes,
    Pairs,
    argsort_descending,
    join_indices,
    match,
    max_overlap,
    rows_by_group,
)
from actorlab.evaluation.protocols import best_threshold, crowddet_ap

OCCLUSION_EDGES = (0.1, 0.3, 0.5)  # of a person's greatest IoU with another
HEIGHT_EDGES = (40, 80, 160, 320)
ABOVE_HALF = float(np.nextafter(0.5, 1))
FALSE_POSITIVES_PER_IMAGE = np.logspace(-2, 0, 9).round(4)
SCORE_THRESHOLDS = np.arange(10) / 10


@dataclass(frozen=True)
class DetectionMatches:
    """A detector's boxes, matched to a dataset's people."""

    truth: Dataset
    detections: pd.DataFrame  # best first, with the columns `is_tp` and `counted`
    matched_score: np.ndarray  # for each true person, the score of the detection that matches them, or -inf

    @classmethod
    def of(cls, truth: Dataset, detections: pd.DataFrame) -> DetectionMatches:
        """Match `detections`, which must lie on `truth`'s keyframes."""
        ranked = detections.iloc[argsort_descending(detections.score.to_numpy(float))].reset_index(drop=True)
        people, ignored, found = _clipped_boxes(truth, truth.boxes, truth.ignored, ranked)
        matched, counted = match_crowd(people, ignored, found, np.arange(len(ranked)))
        matched_score = np.full(len(truth.boxes), -np.inf)
        matched_score[matched[matched >= 0]] = ranked.score[matched >= 0]
        return cls(truth, ranked.assign(is_tp=matched >= 0, counted=counted), matched_score)

    @property
    def ap(self) -> float:
        """The average precision."""
        return crowddet_ap(self.detections.is_tp[self.detections.counted].to_numpy(), len(self.matched_score))

    def curve(self) -> pd.DataFrame:
        """Return precision, recall and false positives per image at each distinct score, highest first."""
        counted = self.detections[self.detections.counted]
        hits, kept = counted.is_tp.cumsum(), np.arange(1, len(counted) + 1)
        points = {
            "precision": hits / kept,
            "recall": hits / len(self.matched_score),
            "fppi": (kept - hits) / len(self.truth.keyframes),
        }
        return counted[["score"]].assign(**points).drop_duplicates("score", keep="last").reset_index(drop=True)

    def best_threshold(self) -> float:
        """Return the score threshold with the best F1, or 0.5 if there is no true positive."""
        counted = self.detections[self.detections.counted]
        return best_threshold(counted.score.to_numpy(float), counted.is_tp.to_numpy(), len(self.matched_score)) or 0.5


@dataclass(frozen=True)
class DetectionMetrics:
    """A detector's metrics, given the score threshold above which its boxes are used."""

    matches: DetectionMatches
    threshold: float

    @cached_property
    def summary(self) -> dict[str, float]:
        """AP, mMR and JI, and the threshold with its precision and recall."""
        truth, found = self.matches.truth, self.matches.detections
        kept = found.is_tp[found.counted & (found.score > self.threshold)]
        people, ignored, boxes = _clipped_boxes(truth, truth.boxes, truth.ignored, found)
        return crowdhuman_metrics(people, ignored, boxes, found.score.to_numpy(float), len(truth.keyframes)) | {
            "threshold": self.threshold,
            "precision": float(kept.sum() / max(1, len(kept))),
            "recall": float(kept.sum() / len(truth.boxes)),
        }

    @cached_property
    def details(self) -> dict[str, object]:
        """The summary, with recall by occlusion and by height."""
        truth = self.matches.truth
        return {
            **self.summary,
            "by_occlusion": self._recall_by(_occlusion_bands(truth)),
            "by_height": self._recall_by(_height_bands(truth)),
        }

    def _recall_by(self, bands: pd.Categorical) -> dict[str, dict[str, float]]:
        """Return the number of people and the recall in each band that has anyone in it."""
        found = pd.Series(self.matches.matched_score > self.threshold).groupby(bands, observed=True)
        return found.agg(people="size", recall="mean").to_dict("index")


def crowdhuman_metrics(truth: Boxes, ignored: Boxes, found: Boxes, scores: np.ndarray, images: int) -> dict[str, float]:
    """Return AP, the log-average miss rate, and the Jaccard index at its best score threshold."""
    matched, counted = match_crowd(truth, ignored, found, argsort_descending(scores))
    is_tp = matched[counted] >= 0
    ignorable, ignorable_truth = (max_overlap(boxes, ignored, ioa) > 0.5 for boxes in (found, truth))

    by_image = zip(rows_by_group(found.frames, images), rows_by_group(truth.frames, images), strict=True)
    jaccard = np.array(
        [
            _jaccard(iou(found.corners[i, None], truth.corners[None, j]), scores[i], ignorable[i], ignorable_truth[j])
            for i, j in by_image
        ]
    )
    images_counted = np.maximum(1, np.isfinite(jaccard).sum(axis=0))
    return {
        "ap": crowddet_ap(is_tp, len(truth)),
        "mmr": _log_average_miss_rate(is_tp, len(truth), images),
        "ji": float((np.nansum(jaccard, axis=0) / images_counted).max()),
    }


def match_crowd(truth: Boxes, ignored: Boxes, found: Boxes, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for the detections in `order`, the person that each matches or -1, and whether it counts.

    An unmatched detection in an ignore region does not count.
    """
    matched = match(Pairs.of(found, truth, order), len(order), ABOVE_HALF, second_choice=True)
    return matched, (matched >= 0) | (max_overlap(found, ignored, ioa) <= 0.5)[order]


def _log_average_miss_rate(is_tp: np.ndarray, true_count: int, images: int) -> float:
    if not len(is_tp):
        return 1.0
    reached = np.searchsorted(np.cumsum(~is_tp) / images, FALSE_POSITIVES_PER_IMAGE).clip(max=len(is_tp) - 1)
    missed = 1 - np.cumsum(is_tp)[reached] / true_count
    return float(missed.prod() ** (1 / len(missed)))


def _jaccard(
    overlaps: np.ndarray, scores: np.ndarray, ignorable: np.ndarray, ignorable_truth: np.ndarray
) -> list[float]:
    """Return one image's Jaccard index at each score threshold, or NaN where it has no people or detections."""
    weights, indices = np.where(overlaps > 0.5, overlaps, 0), []
    for kept in scores > SCORE_THRESHOLDS[:, None]:
        i, j = linear_sum_assignment(weights[kept], maximize=True)
        hit = weights[kept][i, j] > 0
        unmatched = np.delete(~ignorable[kept], i[hit]).sum() + np.delete(~ignorable_truth, j[hit]).sum()
        indices.append(hit.sum() / (hit.sum() + unmatched) if hit.sum() + unmatched else np.nan)
    return indices


def _occlusion_bands(truth: Dataset) -> pd.Categorical:
    """Band people by their greatest IoU with another, since labels seldom say how much of a person is visible."""
    (people,) = _clipped_boxes(truth, truth.boxes)
    i, j, _ = join_indices(people.frames, people.frames)
    greatest = np.zeros(len(people))
    np.maximum.at(greatest, i, iou(people.corners[i], people.corners[j]) * (i != j))
    return _bands(greatest, OCCLUSION_EDGES)


def _height_bands(truth: Dataset) -> pd.Categorical:
    """Band people by their height in pixels."""
    image_heights = truth.boxes.video.map(truth.videos.set_index("video").height)
    return _bands(((truth.boxes.y2 - truth.boxes.y1) * image_heights).to_numpy(float).round(6), HEIGHT_EDGES)


def _bands(values: np.ndarray, edges: tuple[float, ...]) -> pd.Categorical:
    names = [f"under {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"{edges[-1]} and over"]
    return pd.Categorical.from_codes(np.searchsorted(edges, values, side="right"), names)


def _clipped_boxes(truth: Dataset, *tables: pd.DataFrame) -> tuple[Boxes, ...]:
    whole = (Boxes.from_table(truth.keyframes, table) for table in tables)
    return tuple(replace(boxes, corners=boxes.corners.clip(0, 1)) for boxes in whole)
