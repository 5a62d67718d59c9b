"""Mean average precision under each benchmark's own rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from actorlab.evaluation.average_precision import AreaRule, average_precision, envelope, trapezoids
from actorlab.evaluation.matching import Boxes, Pairs, match
from actorlab.evaluation.ordering import best_first, rank_within, rows_by_group

FrameProtocol = Literal["ava", "ava-uncapped", "hie", "jhmdb"]


@dataclass(frozen=True)
class Protocol:
    area: AreaRule
    thresholds: tuple[float, ...] = (0.5,)  # of IoU; with several, their mean is reported
    cap: int | None = None  # on a frame's rows, over all people and classes
    second_choice: bool = False
    inclusive_pixels: bool = False  # a box from pixel 3 to pixel 5 is 3 wide


PROTOCOLS: Mapping[FrameProtocol, Protocol] = {
    "ava": Protocol(envelope, cap=50),
    "ava-uncapped": Protocol(envelope),
    "hie": Protocol(envelope, thresholds=(0.5, 0.6, 0.75)),
    "jhmdb": Protocol(trapezoids, second_choice=True, inclusive_pixels=True),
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


@dataclass(frozen=True)
class Judgement:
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

    def scores(self) -> Scores:
        by_threshold: dict[float, dict[str, float]] = {threshold: {} for threshold in self.rules.thresholds}
        for name, count in self.instances.items():
            for table, (_, right) in zip(by_threshold.values(), self.ranked(name) if count else (), strict=False):
                table[name] = average_precision(self.rules.area, right, count)
        return Scores(by_threshold, self.instances)


def judge_frames(
    truth: Boxes,
    detections: Boxes,
    scores: np.ndarray,
    classes: list[str],
    rules: Protocol,
    excused: np.ndarray | None = None,
) -> Judgement:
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
    judgement = judge_pairs(pairs, truth.classes, detections.classes[order], classes, rules)
    return replace(judgement, excused=None if excused is None else excused[order], rows=order)


def judge_pairs(
    pairs: Pairs, true_classes: np.ndarray, detected_classes: np.ndarray, classes: list[str], rules: Protocol
) -> Judgement:
    """For boxes and tubes alike. Detections are numbered best first."""
    return Judgement(
        rules,
        dict(zip(classes, np.bincount(true_classes, minlength=len(classes)).tolist(), strict=True)),
        dict(zip(classes, rows_by_group(detected_classes, len(classes)), strict=False)),
        [match(pairs, len(detected_classes), threshold, rules.second_choice) >= 0 for threshold in rules.thresholds],
    )


def _mean(per_class: dict[str, float]) -> float:
    return float(np.mean(list(per_class.values()) or [0.0]))
