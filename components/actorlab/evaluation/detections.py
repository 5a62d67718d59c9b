"""How well a table of detections finds a dataset's people, by CrowdHuman's rules."""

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


@dataclass(frozen=True)
class DetectionMatches:
    truth: Dataset
    detections: pd.DataFrame  # best first, with the columns `right` and `counted`
    found_at: np.ndarray  # for each true person, the score of the detection that claims them, or -inf

    @classmethod
    def of(cls, truth: Dataset, detections: pd.DataFrame) -> DetectionMatches:
        """`detections` lie on `truth`'s keyframes."""
        ranked = detections.iloc[argsort_descending(detections.score.to_numpy(float))].reset_index(drop=True)
        people, ignored, found = _located(truth, truth.boxes, truth.ignored, ranked)
        claims, counted = match_crowd(people, ignored, found, np.arange(len(ranked)))
        found_at = np.full(len(truth.boxes), -np.inf)
        found_at[claims[claims >= 0]] = ranked.score[claims >= 0]
        return cls(truth, ranked.assign(right=claims >= 0, counted=counted), found_at)

    @property
    def ap(self) -> float:
        return crowddet_ap(self.detections.right[self.detections.counted].to_numpy(), len(self.found_at))

    def curve(self) -> pd.DataFrame:
        """What keeping the detections down to each score gives. Equal scores are kept or dropped together."""
        counted = self.detections[self.detections.counted]
        hits, kept = counted.right.cumsum(), np.arange(1, len(counted) + 1)
        points = {
            "precision": hits / kept,
            "recall": hits / len(self.found_at),
            "fppi": (kept - hits) / len(self.truth.keyframes),
        }
        return counted[["score"]].assign(**points).drop_duplicates("score", keep="last").reset_index(drop=True)

    def best_threshold(self) -> float:
        counted = self.detections[self.detections.counted]
        return best_threshold(counted.score.to_numpy(float), counted.right.to_numpy(), len(self.found_at)) or 0.5


@dataclass(frozen=True)
class DetectionMetrics:
    """A detector's verdict, with the score above which its boxes are used."""

    matches: DetectionMatches
    threshold: float

    @cached_property
    def summary(self) -> dict[str, float]:
        truth, found = self.matches.truth, self.matches.detections
        kept = found.right[found.counted & (found.score > self.threshold)]
        people, ignored, boxes = _located(truth, truth.boxes, truth.ignored, found)
        return crowdhuman_metrics(people, ignored, boxes, found.score.to_numpy(float), len(truth.keyframes)) | {
            "threshold": self.threshold,
            "precision": float(kept.sum() / max(1, len(kept))),
            "recall": float(kept.sum() / len(truth.boxes)),
        }

    @cached_property
    def details(self) -> dict[str, object]:
        truth = self.matches.truth
        return {**self.summary, "by_occlusion": self._by(occlusions(truth)), "by_height": self._by(heights(truth))}

    def _by(self, bands: pd.Categorical) -> dict[str, dict[str, float]]:
        """For each band that has someone in it."""
        found = pd.Series(self.matches.found_at > self.threshold).groupby(bands, observed=True)
        return found.agg(people="size", recall="mean").to_dict("index")


def occlusions(truth: Dataset) -> pd.Categorical:
    """Each person's greatest IoU with another, in bands. Labels seldom say how much of a person is visible."""
    (people,) = _located(truth, truth.boxes)
    i, j, _ = join_indices(people.frames, people.frames)
    greatest = np.zeros(len(people))
    np.maximum.at(greatest, i, iou(people.corners[i], people.corners[j]) * (i != j))
    return _bands(greatest, OCCLUSION_EDGES)


def heights(truth: Dataset) -> pd.Categorical:
    """Each person's height in pixels, in bands."""
    picture_heights = truth.boxes.video.map(truth.videos.set_index("video").height)
    return _bands(((truth.boxes.y2 - truth.boxes.y1) * picture_heights).to_numpy(float).round(6), HEIGHT_EDGES)


def _bands(values: np.ndarray, edges: tuple[float, ...]) -> pd.Categorical:
    names = [f"under {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"{edges[-1]} and over"]
    return pd.Categorical.from_codes(np.searchsorted(edges, values, side="right"), names)


def _located(truth: Dataset, *tables: pd.DataFrame) -> tuple[Boxes, ...]:
    whole = (Boxes.from_table(truth.keyframes, table) for table in tables)
    return tuple(replace(boxes, corners=boxes.corners.clip(0, 1)) for boxes in whole)


# JOINED: CrowdHuman's figures for a person detector, as CrowdDet computes them.

ABOVE_HALF = float(np.nextafter(0.5, 1))
FALSE_POSITIVES_PER_IMAGE = np.logspace(-2, 0, 9).round(4)
SCORE_THRESHOLDS = np.arange(10) / 10


def crowdhuman_metrics(truth: Boxes, ignored: Boxes, found: Boxes, scores: np.ndarray, images: int) -> dict[str, float]:
    """AP, the log-average miss rate, and the Jaccard index at its best score threshold."""
    claims, counted = match_crowd(truth, ignored, found, argsort_descending(scores))
    right = claims[counted] >= 0
    excused, excused_truth = (max_overlap(boxes, ignored, ioa) > 0.5 for boxes in (found, truth))

    by_image = zip(rows_by_group(found.frames, images), rows_by_group(truth.frames, images), strict=True)
    jaccard = np.array(
        [
            _jaccard(iou(found.corners[i, None], truth.corners[None, j]), scores[i], excused[i], excused_truth[j])
            for i, j in by_image
        ]
    )
    images_counted = np.maximum(1, np.isfinite(jaccard).sum(axis=0))
    return {
        "ap": crowddet_ap(right, len(truth)),
        "mmr": _log_average_miss_rate(right, len(truth), images),
        "ji": float((np.nansum(jaccard, axis=0) / images_counted).max()),
    }


def match_crowd(truth: Boxes, ignored: Boxes, found: Boxes, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the detections in this order: whom each claims or -1, and whether it counts. An ignore region excuses."""
    claims = match(Pairs.of(found, truth, order), len(order), ABOVE_HALF, second_choice=True)
    return claims, (claims >= 0) | (max_overlap(found, ignored, ioa) <= 0.5)[order]


def _log_average_miss_rate(right: np.ndarray, truths: int, images: int) -> float:
    if not len(right):
        return 1.0
    reached = np.searchsorted(np.cumsum(~right) / images, FALSE_POSITIVES_PER_IMAGE).clip(max=len(right) - 1)
    missed = 1 - np.cumsum(right)[reached] / truths
    return float(missed.prod() ** (1 / len(missed)))


def _jaccard(overlaps: np.ndarray, scores: np.ndarray, excused: np.ndarray, excused_truth: np.ndarray) -> list[float]:
    """One image's index at each score threshold; NaN where it has neither people nor detections."""
    weights, indices = np.where(overlaps > 0.5, overlaps, 0), []
    for kept in scores > SCORE_THRESHOLDS[:, None]:
        i, j = linear_sum_assignment(weights[kept], maximize=True)
        matched = weights[kept][i, j] > 0
        spare = np.delete(~excused[kept], i[matched]).sum() + np.delete(~excused_truth, j[matched]).sum()
        indices.append(matched.sum() / (matched.sum() + spare) if matched.sum() + spare else np.nan)
    return indices
