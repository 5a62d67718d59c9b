"""How well a table of detections finds a dataset's people, by CrowdHuman's rules."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from actorlab.data.dataset import Dataset
from actorlab.data.geometry import iou
from actorlab.evaluation.average_precision import best_threshold, unanchored_ap
from actorlab.evaluation.crowds import claimed_people, crowd_scores
from actorlab.evaluation.matching import Boxes
from actorlab.evaluation.ordering import best_first, pair_up

OCCLUSION_EDGES = (0.1, 0.3, 0.5)  # of a person's greatest IoU with another
HEIGHT_EDGES = (40, 80, 160, 320)


@dataclass(frozen=True)
class Verdict:
    truth: Dataset
    detections: pd.DataFrame  # best first, with the columns `right` and `counted`
    found_at: np.ndarray  # for each true person, the score of the detection that claims them, or -inf

    @classmethod
    def of(cls, truth: Dataset, detections: pd.DataFrame) -> Verdict:
        """`detections` lie on `truth`'s keyframes."""
        ranked = detections.iloc[best_first(detections.score.to_numpy(float))].reset_index(drop=True)
        people, ignored, found = _located(truth, truth.boxes, truth.ignored, ranked)
        claims, counted = claimed_people(people, ignored, found, np.arange(len(ranked)))
        found_at = np.full(len(truth.boxes), -np.inf)
        found_at[claims[claims >= 0]] = ranked.score[claims >= 0]
        return cls(truth, ranked.assign(right=claims >= 0, counted=counted), found_at)

    @property
    def ap(self) -> float:
        return unanchored_ap(self.detections.right[self.detections.counted].to_numpy(), len(self.found_at))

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
class Assessment:
    """A detector's verdict, with the score above which its boxes are used."""

    verdict: Verdict
    threshold: float

    @cached_property
    def headline(self) -> dict[str, float]:
        truth, found = self.verdict.truth, self.verdict.detections
        kept = found.right[found.counted & (found.score > self.threshold)]
        people, ignored, boxes = _located(truth, truth.boxes, truth.ignored, found)
        return crowd_scores(people, ignored, boxes, found.score.to_numpy(float), len(truth.keyframes)) | {
            "threshold": self.threshold,
            "precision": float(kept.sum() / max(1, len(kept))),
            "recall": float(kept.sum() / len(truth.boxes)),
        }

    @cached_property
    def figures(self) -> dict[str, object]:
        truth = self.verdict.truth
        return {**self.headline, "by_occlusion": self._by(occlusions(truth)), "by_height": self._by(heights(truth))}

    def _by(self, bands: pd.Categorical) -> dict[str, dict[str, float]]:
        """For each band that has someone in it."""
        found = pd.Series(self.verdict.found_at > self.threshold).groupby(bands, observed=True)
        return found.agg(people="size", recall="mean").to_dict("index")


def occlusions(truth: Dataset) -> pd.Categorical:
    """Each person's greatest IoU with another, in bands. Labels seldom say how much of a person is visible."""
    (people,) = _located(truth, truth.boxes)
    i, j, _ = pair_up(people.frames, people.frames)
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
    whole = (Boxes.on(truth.keyframes, table) for table in tables)
    return tuple(replace(boxes, corners=boxes.corners.clip(0, 1)) for boxes in whole)
