"""Frame-mAP under each benchmark's own rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from actorlab.components.data.dataset import BOX, KEYFRAME, Dataset
from actorlab.components.metrics.average_precision import envelope_ap, trapezoid_ap
from actorlab.components.metrics.matching import Boxes, match
from actorlab.components.section import Section

ProtocolName = Literal["ava-uncapped", "jhmdb"]


class EvaluateSettings(Section):
    protocol: ProtocolName = Field("ava-uncapped", description="Whose rules to score by")


@dataclass(frozen=True)
class Protocol:
    average_precision: Callable[[np.ndarray, int], float]
    second_choice: bool = False
    inclusive_pixels: bool = False  # a box from pixel 3 to pixel 5 is 3 wide
    threshold: float = 0.5


PROTOCOLS: dict[ProtocolName, Protocol] = {
    "ava-uncapped": Protocol(envelope_ap),
    "jhmdb": Protocol(trapezoid_ap, second_choice=True, inclusive_pixels=True),
}


@dataclass(frozen=True)
class Scores:
    per_class: dict[str, float | None]  # None for a class with no true box, which the mean leaves out
    instances: dict[str, int]

    @property
    def map(self) -> float:
        return float(np.mean([ap for ap in self.per_class.values() if ap is not None] or [0.0]))


def frame_map(truth: Dataset, people: pd.DataFrame, scores: np.ndarray, protocol: ProtocolName) -> Scores:
    """Score `people`, boxes on `truth`'s keyframes, whose actions have `scores` of (people, classes)."""
    rules = PROTOCOLS[protocol]
    true_boxes = _instances(truth, truth.boxes, truth.action_matrix(), rules)
    scored = truth.labelled_matrix(people.video)
    detections = _instances(truth, people, scored, rules)[np.argsort(-scores[scored], kind="stable")]
    return score_ranked(true_boxes, detections, truth.classes, rules)


def score_ranked(truth: Boxes, detections: Boxes, classes: list[str], rules: Protocol) -> Scores:
    """Score detections that are given best first."""
    right = match(truth, detections, rules.threshold, rules.second_choice)
    counts = np.bincount(truth.classes, minlength=len(classes)).tolist()
    per_class = {
        name: rules.average_precision(right[detections.classes == number], count) if count else None
        for number, (name, count) in enumerate(zip(classes, counts, strict=True))
    }
    return Scores(per_class, dict(zip(classes, counts, strict=True)))


def _instances(truth: Dataset, people: pd.DataFrame, chosen: np.ndarray, rules: Protocol) -> Boxes:
    """A row for each True in `chosen`, which is (people, classes)."""
    keyframes = pd.MultiIndex.from_frame(truth.keyframes[KEYFRAME])
    frames = keyframes.get_indexer(pd.MultiIndex.from_frame(people[KEYFRAME]))
    assert (frames >= 0).all(), "people are found on the keyframes that are scored"
    corners = people[BOX].to_numpy(float, copy=True)
    if rules.inclusive_pixels:
        corners *= np.tile(truth.videos.set_index("video").loc[people.video, ["width", "height"]].to_numpy(), 2)
        corners[:, 2:] += 1
    rows, classes = np.nonzero(chosen)
    return Boxes(frames[rows], classes, corners[rows])
