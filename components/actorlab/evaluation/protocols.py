"""The area under a precision-recall curve.

A rule sees only the right detections, best first: how many times each counts, and how many detections are kept once it
is. A second axis holds several weightings at once, as a bootstrap needs. The area is in true boxes.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError
from actorlab.data.geometry import iou, safe_divide
from actorlab.data.tables import BOX
from actorlab.evaluation.matching import Boxes, Pairs, argsort_descending, match, rank_within, rows_by_group

AreaRule = Callable[[np.ndarray, np.ndarray], np.ndarray]


def interpolated_area(weights: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """VOC 2010 and AVA: each step in recall counts at the best precision from there on."""
    precision = safe_divide(weights.cumsum(axis=0), kept)
    return (np.maximum.accumulate(precision[::-1])[::-1] * weights).sum(axis=0)


def trapezoidal_area(weights: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """ACT and MOC: trapezoids, starting from a precision of 1."""
    wrong = kept - weights.cumsum(axis=0)
    return ((1 - (safe_divide(wrong, kept - weights) + safe_divide(wrong, kept)) / 2) * weights).sum(axis=0)


def average_precision(rule: AreaRule, right: np.ndarray, truths: int) -> float:
    """`right` has the hits and misses of one class, best first."""
    hits = np.flatnonzero(right)
    return float(rule(np.ones(len(hits)), hits + 1) / truths)


def crowddet_ap(right: np.ndarray, truths: int) -> float:
    """CrowdDet: trapezoids from the first detection on, so even a perfect detector loses one step."""
    return average_precision(trapezoidal_area, right, truths) - float(right[:1].sum() / truths)


def best_threshold(scores: np.ndarray, right: np.ndarray, truths: int) -> float | None:
    """Scores above it give the best F1; None if nothing is right. Both arrays are best first.

    It lies midway between the last score that is kept and the first that is dropped. Equal scores go together.
    """
    if not right.any():
        return None
    following = np.append(scores[1:], 0)
    f1 = right.cumsum() / (np.arange(1, len(right) + 1) + truths)
    last = np.argmax(f1 * (scores > following))
    return float(scores[last] + following[last]) / 2


# JOINED: Mean average precision under each benchmark's own rules.

FrameProtocol = Literal["ava", "ava-uncapped", "hie", "jhmdb"]


@dataclass(frozen=True)
class Protocol:
    area: AreaRule
    thresholds: tuple[float, ...] = (0.5,)  # of IoU; with several, their mean is reported
    cap: int | None = None  # on a frame's rows, over all people and classes
    second_choice: bool = False
    inclusive_pixels: bool = False  # a box from pixel 3 to pixel 5 is 3 wide


PROTOCOLS: Mapping[FrameProtocol, Protocol] = {
    "ava": Protocol(interpolated_area, cap=50),
    "ava-uncapped": Protocol(interpolated_area),
    "hie": Protocol(interpolated_area, thresholds=(0.5, 0.6, 0.75)),
    "jhmdb": Protocol(trapezoidal_area, second_choice=True, inclusive_pixels=True),
}


@dataclass(frozen=True)
class APMetrics:
    by_threshold: dict[float, dict[str, float]]  # each class that has a true box; the others have no AP
    instances: dict[str, int]

    @property
    def per_class(self) -> dict[str, float]:
        tables = list(self.by_threshold.values())
        return {name: float(np.mean([table[name] for table in tables])) for name in tables[0]}

    @property
    def map(self) -> float:
        return _mean(self.per_class)

    def as_json(self) -> dict[str, object]:
        return {
            "map": self.map,
            "per_class": self.per_class,
            "map_at": {f"{threshold:g}": _mean(table) for threshold, table in self.by_threshold.items()},
            "without_truth": [name for name, count in self.instances.items() if not count],
        }


@dataclass(frozen=True)
class MatchResult:
    """Detections are numbered best first."""

    rules: Protocol
    instances: dict[str, int]
    numbers: dict[str, np.ndarray]  # of each class's detections
    right: list[np.ndarray]  # at each of the rules' thresholds
    excused: np.ndarray | None = None
    rows: np.ndarray | None = None  # where each number was among the detections that were given

    def ranked(self, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """At each threshold: the rows of this class that count, best first, and which of them are right."""
        for right in self.right:
            numbers = self.numbers[name]
            if self.excused is not None:
                numbers = numbers[right[numbers] | ~self.excused[numbers]]
            yield numbers if self.rows is None else self.rows[numbers], right[numbers]

    def metrics(self) -> APMetrics:
        by_threshold: dict[float, dict[str, float]] = {threshold: {} for threshold in self.rules.thresholds}
        for name, count in self.instances.items():
            for table, (_, right) in zip(by_threshold.values(), self.ranked(name) if count else (), strict=False):
                table[name] = average_precision(self.rules.area, right, count)
        return APMetrics(by_threshold, self.instances)


def match_frames(
    truth: Boxes,
    detections: Boxes,
    scores: np.ndarray,
    classes: list[str],
    rules: Protocol,
    excused: np.ndarray | None = None,
) -> MatchResult:
    """A detection whose frame or class is -1 is not scored. One that is `excused` counts only if it is right."""
    order = argsort_descending(scores)
    order = order[((detections.frames >= 0) & (detections.classes >= 0))[order]]
    if rules.cap:
        order = order[rank_within(detections.frames[order]) < rules.cap]
    if rules.inclusive_pixels:
        truth, detections = (Boxes(one.frames, one.classes, one.corners + (0, 0, 1, 1)) for one in (truth, detections))  # noqa: RUF005
    else:  # AVA's evaluator drops empty boxes, after they have used their places under the cap
        x1, y1, x2, y2 = detections.corners.T
        order = order[((x1 < x2) & (y1 < y2))[order]]
    pairs = Pairs.of(detections, truth, order)
    judgement = match_pairs(pairs, truth.classes, detections.classes[order], classes, rules)
    return replace(judgement, excused=None if excused is None else excused[order], rows=order)


def match_pairs(
    pairs: Pairs, true_classes: np.ndarray, detected_classes: np.ndarray, classes: list[str], rules: Protocol
) -> MatchResult:
    """For boxes and tubes alike. Detections are numbered best first."""
    return MatchResult(
        rules,
        dict(zip(classes, np.bincount(true_classes, minlength=len(classes)).tolist(), strict=True)),
        dict(zip(classes, rows_by_group(detected_classes, len(classes)), strict=False)),
        [match(pairs, len(detected_classes), threshold, rules.second_choice) >= 0 for threshold in rules.thresholds],
    )


def _mean(per_class: dict[str, float]) -> float:
    return float(np.mean(list(per_class.values()) or [0.0]))


# JOINED: Video-mAP, by the rules of ACT and MOC.

TUBE = ["video", "class", "track"]
COCO_THRESHOLDS = tuple(step / 100 for step in range(50, 100, 5))
TUBE_PROTOCOL = Protocol(trapezoidal_area, (0.2, *COCO_THRESHOLDS), second_choice=True)


def video_map(truth: pd.DataFrame, found: pd.DataFrame, classes: list[str]) -> dict[str, object]:
    """Rows have `TUBE`, a frame and corners in pixels; a found tube scores the mean of its rows.

    Two tubes overlap by their IoU in time, times their boxes' mean IoU on the frames that they share.
    """
    true_tubes, tubes = _tubes(truth.assign(score=0.0), "truth"), _tubes(found, "predictions")
    boxes, true_boxes = (
        rows.merge(ids[[*TUBE, "number"]], on=TUBE) for rows, ids in ((found, tubes), (truth, true_tubes))
    )
    both = boxes.merge(true_boxes, on=["video", "class", "frame"], suffixes=("", "_true"))
    corners = [both[[f"{name}{side}" for name in BOX]].to_numpy() + np.array([0, 0, 1, 1]) for side in ("", "_true")]
    shared = both.assign(iou=iou(*corners)).groupby(["number", "number_true"]).iou.agg(["sum", "size"]).reset_index()
    i, j = shared.number.to_numpy(int), shared.number_true.to_numpy(int)
    spans = tubes.frames.to_numpy()[i] + true_tubes.frames.to_numpy()[j] - shared["size"].to_numpy()
    groups = true_tubes.groupby(["video", "class"]).ngroup().to_numpy()[j]
    pairs = Pairs(i, j, groups, shared["sum"].to_numpy() / spans)

    scores = match_pairs(
        pairs, true_tubes["class"].to_numpy(), tubes["class"].to_numpy(), classes, TUBE_PROTOCOL
    ).metrics()

    def at(*thresholds: float) -> APMetrics:
        return APMetrics({threshold: scores.by_threshold[threshold] for threshold in thresholds}, scores.instances)

    map_at = {f"{threshold:g}": at(threshold).map for threshold in (0.2, 0.5, 0.75)}
    return at(0.5).as_json() | {"map_at": map_at | {"0.5:0.95": at(*COCO_THRESHOLDS).map}}


def _tubes(rows: pd.DataFrame, side: str) -> pd.DataFrame:
    """A row for each tube, numbered best first."""
    tubes = rows.groupby(TUBE, sort=False).agg(
        score=("score", "mean"), first=("frame", "min"), last=("frame", "max"), frames=("frame", "size")
    )
    broken = tubes[tubes["last"] - tubes["first"] + 1 != tubes.frames]
    if len(broken) or rows.duplicated([*TUBE, "frame"]).any():
        raise UserError(f"A tube in the {side} skips or repeats a frame. Give each unbroken run its own track.")
    return tubes.sort_values("score", ascending=False, kind="stable").reset_index().assign(number=range(len(tubes)))
