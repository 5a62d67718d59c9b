"""Average precision, frame-mAP and video-mAP under each benchmark's own rules."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError
from actorlab.data.geometry import iou, safe_divide
from actorlab.data.tables import BOX
from actorlab.evaluation.matching import Boxes, Pairs, argsort_descending, match, rank_within, rows_by_group

# Computes the area under a precision-recall curve, in units of true boxes, from two arrays with a row for each true
# positive, best first: how many times it counts, and how many detections are kept down to it. An optional second axis
# holds several weightings at once, for the bootstrap.
AreaRule = Callable[[np.ndarray, np.ndarray], np.ndarray]


def interpolated_area(weights: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The area rule of VOC 2010 and AVA: each step in recall counts at the best precision from there on."""
    precision = safe_divide(weights.cumsum(axis=0), kept)
    return (np.maximum.accumulate(precision[::-1])[::-1] * weights).sum(axis=0)


def trapezoidal_area(weights: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The area rule of ACT and MOC: trapezoids, starting from a precision of 1."""
    false_positives = kept - weights.cumsum(axis=0)
    return (
        (1 - (safe_divide(false_positives, kept - weights) + safe_divide(false_positives, kept)) / 2) * weights
    ).sum(axis=0)


def average_precision(rule: AreaRule, is_tp: np.ndarray, true_count: int) -> float:
    """Return one class's AP. `is_tp` says which of its detections are true positives, best first."""
    hits = np.flatnonzero(is_tp)
    return float(rule(np.ones(len(hits)), hits + 1) / true_count)


def crowddet_ap(is_tp: np.ndarray, true_count: int) -> float:
    """Return AP as CrowdDet does: by trapezoids from the first detection, so a perfect detector loses one step."""
    return average_precision(trapezoidal_area, is_tp, true_count) - float(is_tp[:1].sum() / true_count)


def best_threshold(scores: np.ndarray, is_tp: np.ndarray, true_count: int) -> float | None:
    """Return the score threshold with the best F1, or None with no true positive. Both arrays are best first.

    It lies midway between the last score that is kept and the first that is dropped. Equal scores stay together.
    """
    if not is_tp.any():
        return None
    following = np.append(scores[1:], 0)
    f1 = is_tp.cumsum() / (np.arange(1, len(is_tp) + 1) + true_count)
    last = np.argmax(f1 * (scores > following))
    return float(scores[last] + following[last]) / 2


FrameProtocol = Literal["ava", "ava-uncapped", "hie", "jhmdb"]


@dataclass(frozen=True)
class Protocol:
    """A benchmark's rules for matching detections and computing AP."""

    area: AreaRule
    thresholds: tuple[float, ...] = (0.5,)  # of IoU; with several, their mean is reported
    cap: int | None = None  # the most detections on a frame, over all people and classes
    second_choice: bool = False  # a detection whose best true box is taken may match another
    inclusive_pixels: bool = False  # a box from pixel 3 to pixel 5 is 3 wide


PROTOCOLS: Mapping[FrameProtocol, Protocol] = {
    "ava": Protocol(interpolated_area, cap=50),
    "ava-uncapped": Protocol(interpolated_area),
    "hie": Protocol(interpolated_area, thresholds=(0.5, 0.6, 0.75)),
    "jhmdb": Protocol(trapezoidal_area, second_choice=True, inclusive_pixels=True),
}


@dataclass(frozen=True)
class APMetrics:
    """The AP of each class at each IoU threshold. A class with no true box has no AP."""

    by_threshold: dict[float, dict[str, float]]  # IoU threshold -> AP of each class that has a true box
    instances: dict[str, int]  # the number of true boxes of each class

    @property
    def per_class(self) -> dict[str, float]:
        """Each class's AP, averaged over the IoU thresholds."""
        tables = list(self.by_threshold.values())
        return {name: float(np.mean([table[name] for table in tables])) for name in tables[0]}

    @property
    def map(self) -> float:
        """The mean AP over the classes that have a true box."""
        return _mean(self.per_class)

    def as_json(self) -> dict[str, object]:
        """Return the fields that `metrics.json` and `actorlab score --json` give."""
        return {
            "map": self.map,
            "per_class": self.per_class,
            "map_at": {f"{threshold:g}": _mean(table) for threshold, table in self.by_threshold.items()},
            "without_truth": [name for name, count in self.instances.items() if not count],
        }


@dataclass(frozen=True)
class MatchResult:
    """Which detections are true positives under a protocol. Detections are numbered best first."""

    protocol: Protocol
    instances: dict[str, int]
    numbers: dict[str, np.ndarray]  # of each class's detections
    is_tp: list[np.ndarray]  # one array for each of the protocol's IoU thresholds
    ignorable: np.ndarray | None = None  # these never count as false positives
    rows: np.ndarray | None = None  # where each number was among the detections that were given

    def ranked(self, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each IoU threshold, a class's rows that count, best first, and which are true positives."""
        for is_tp in self.is_tp:
            numbers = self.numbers[name]
            if self.ignorable is not None:
                numbers = numbers[is_tp[numbers] | ~self.ignorable[numbers]]
            yield numbers if self.rows is None else self.rows[numbers], is_tp[numbers]

    def metrics(self) -> APMetrics:
        """Compute the AP of each class."""
        by_threshold: dict[float, dict[str, float]] = {threshold: {} for threshold in self.protocol.thresholds}
        for name, count in self.instances.items():
            for table, (_, is_tp) in zip(by_threshold.values(), self.ranked(name) if count else (), strict=False):
                table[name] = average_precision(self.protocol.area, is_tp, count)
        return APMetrics(by_threshold, self.instances)


def match_frames(
    truth: Boxes,
    detections: Boxes,
    scores: np.ndarray,
    classes: list[str],
    protocol: Protocol,
    ignorable: np.ndarray | None = None,
) -> MatchResult:
    """Match detections to the true boxes of the same frame and class.

    A detection whose frame or class is -1 is not scored. An `ignorable` one counts only if it is a true positive.
    """
    order = argsort_descending(scores)
    order = order[((detections.frames >= 0) & (detections.classes >= 0))[order]]
    if protocol.cap:
        order = order[rank_within(detections.frames[order]) < protocol.cap]
    if protocol.inclusive_pixels:
        truth, detections = (Boxes(one.frames, one.classes, one.corners + (0, 0, 1, 1)) for one in (truth, detections))  # noqa: RUF005
    else:  # AVA's evaluator drops empty boxes, after they have used their places under the cap
        x1, y1, x2, y2 = detections.corners.T
        order = order[((x1 < x2) & (y1 < y2))[order]]
    pairs = Pairs.of(detections, truth, order)
    result = match_pairs(pairs, truth.classes, detections.classes[order], classes, protocol)
    return replace(result, ignorable=None if ignorable is None else ignorable[order], rows=order)


def match_pairs(
    pairs: Pairs, true_classes: np.ndarray, detected_classes: np.ndarray, classes: list[str], protocol: Protocol
) -> MatchResult:
    """Match boxes or tubes at each of the protocol's thresholds. Detections are numbered best first."""
    return MatchResult(
        protocol,
        dict(zip(classes, np.bincount(true_classes, minlength=len(classes)).tolist(), strict=True)),
        dict(zip(classes, rows_by_group(detected_classes, len(classes)), strict=False)),
        [
            match(pairs, len(detected_classes), threshold, protocol.second_choice) >= 0
            for threshold in protocol.thresholds
        ],
    )


def _mean(per_class: dict[str, float]) -> float:
    return float(np.mean(list(per_class.values()) or [0.0]))


TUBE = ["video", "class", "track"]
COCO_THRESHOLDS = tuple(step / 100 for step in range(50, 100, 5))
TUBE_PROTOCOL = Protocol(trapezoidal_area, (0.2, *COCO_THRESHOLDS), second_choice=True)


def video_map(truth: pd.DataFrame, predicted: pd.DataFrame, classes: list[str]) -> dict[str, object]:
    """Compute video-mAP by the rules of ACT and MOC.

    Rows have the columns of `TUBE`, a frame and corners in pixels. A predicted tube's score is the mean of its rows'.
    The overlap of two tubes is their temporal IoU times the mean IoU of their boxes on the frames that they share.
    """
    true_tubes, tubes = _tubes(truth.assign(score=0.0), "truth"), _tubes(predicted, "predictions")
    boxes, true_boxes = (
        rows.merge(ids[[*TUBE, "number"]], on=TUBE) for rows, ids in ((predicted, tubes), (truth, true_tubes))
    )
    both = boxes.merge(true_boxes, on=["video", "class", "frame"], suffixes=("", "_true"))
    corners = [both[[f"{name}{side}" for name in BOX]].to_numpy() + np.array([0, 0, 1, 1]) for side in ("", "_true")]
    shared = both.assign(iou=iou(*corners)).groupby(["number", "number_true"]).iou.agg(["sum", "size"]).reset_index()
    i, j = shared.number.to_numpy(int), shared.number_true.to_numpy(int)
    spans = tubes.frames.to_numpy()[i] + true_tubes.frames.to_numpy()[j] - shared["size"].to_numpy()
    groups = true_tubes.groupby(["video", "class"]).ngroup().to_numpy()[j]
    pairs = Pairs(i, j, groups, shared["sum"].to_numpy() / spans)

    true_classes, detected_classes = true_tubes["class"].to_numpy(), tubes["class"].to_numpy()
    metrics = match_pairs(pairs, true_classes, detected_classes, classes, TUBE_PROTOCOL).metrics()

    def at(*thresholds: float) -> APMetrics:
        return APMetrics({threshold: metrics.by_threshold[threshold] for threshold in thresholds}, metrics.instances)

    map_at = {f"{threshold:g}": at(threshold).map for threshold in (0.2, 0.5, 0.75)}
    return at(0.5).as_json() | {"map_at": map_at | {"0.5:0.95": at(*COCO_THRESHOLDS).map}}


def _tubes(rows: pd.DataFrame, side: str) -> pd.DataFrame:
    """Return a row for each tube, numbered best first."""
    tubes = rows.groupby(TUBE, sort=False).agg(
        score=("score", "mean"), first=("frame", "min"), last=("frame", "max"), frames=("frame", "size")
    )
    broken = tubes[tubes["last"] - tubes["first"] + 1 != tubes.frames]
    if len(broken) or rows.duplicated([*TUBE, "frame"]).any():
        raise UserError(f"A tube in the {side} skips or repeats a frame. Give each unbroken run its own track.")
    return tubes.sort_values("score", ascending=False, kind="stable").reset_index().assign(number=range(len(tubes)))
