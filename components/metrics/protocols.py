"""Mean average precision under each benchmark's own rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from actorlab.components.metrics.average_precision import envelope_ap, trapezoid_ap
from actorlab.components.metrics.matching import Boxes, Pairs, match
from actorlab.components.metrics.ordering import best_first, rank_within, rows_by_group

FrameProtocol = Literal["ava", "ava-uncapped", "hie", "jhmdb"]


@dataclass(frozen=True)
class Protocol:
    average_precision: Callable[[np.ndarray, int], float]
    thresholds: tuple[float, ...] = (0.5,)  # of IoU; with several, their mean is reported
    cap: int | None = None  # on a frame's rows, over all people and classes
    second_choice: bool = False
    inclusive_pixels: bool = False  # a box from pixel 3 to pixel 5 is 3 wide


PROTOCOLS: Mapping[FrameProtocol, Protocol] = {
    "ava": Protocol(envelope_ap, cap=50),
    "ava-uncapped": Protocol(envelope_ap),
    "hie": Protocol(envelope_ap, thresholds=(0.5, 0.6, 0.75)),
    "jhmdb": Protocol(trapezoid_ap, second_choice=True, inclusive_pixels=True),
}


@dataclass(frozen=True)
class Scores:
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


def score_frames(
    truth: Boxes,
    detections: Boxes,
    scores: np.ndarray,
    classes: list[str],
    rules: Protocol,
    excused: np.ndarray | None = None,
) -> Scores:
    """A detection whose frame or class is -1 is not scored. One that is `excused` counts only if it is right."""
    order = best_first(scores)
    order = order[((detections.frames >= 0) & (detections.classes >= 0))[order]]
    if rules.cap:
        order = order[rank_within(detections.frames[order]) < rules.cap]
    if rules.inclusive_pixels:
        truth, detections = (Boxes(one.frames, one.classes, one.corners + (0, 0, 1, 1)) for one in (truth, detections))  # noqa: RUF005
    else:  # AVA's evaluator drops empty boxes, after they have used their places under the cap
        x1, y1, x2, y2 = detections.corners.T
        order = order[((x1 < x2) & (y1 < y2))[order]]
    pairs = Pairs.of(detections, truth, order)
    return score_pairs(
        pairs, truth.classes, detections.classes[order], classes, rules, None if excused is None else excused[order]
    )


def score_pairs(
    pairs: Pairs,
    true_classes: np.ndarray,
    detected_classes: np.ndarray,
    classes: list[str],
    rules: Protocol,
    excused: np.ndarray | None = None,
) -> Scores:
    """For boxes and tubes alike. Detections are numbered best first."""
    counts = np.bincount(true_classes, minlength=len(classes)).tolist()
    rows_of_class = rows_by_group(detected_classes, len(classes))
    by_threshold = {}
    for threshold in rules.thresholds:
        right = match(pairs, len(detected_classes), threshold, rules.second_choice) >= 0
        counted = np.ones(len(right), bool) if excused is None else right | ~excused
        by_threshold[threshold] = {
            name: rules.average_precision(right[rows][counted[rows]], count)
            for name, rows, count in zip(classes, rows_of_class, counts, strict=False)
            if count
        }
    return Scores(by_threshold, dict(zip(classes, counts, strict=True)))


def _mean(per_class: dict[str, float]) -> float:
    return float(np.mean(list(per_class.values()) or [0.0]))
