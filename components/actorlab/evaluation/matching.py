"""Deciding which detections are right."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from actorlab.data.geometry import iou
from actorlab.data.tables import BOX, keyframe_numbers
from actorlab.evaluation.ordering import pair_up, rank_within

Overlap = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Boxes:
    """Parallel arrays. A person with two actions is two rows."""

    frames: np.ndarray
    classes: np.ndarray
    corners: np.ndarray  # (rows, 4)

    @classmethod
    def on(cls, keyframes: pd.DataFrame, table: pd.DataFrame) -> Boxes:
        """A table's boxes, all of one class, with their keyframes' numbers as frames."""
        frames = keyframe_numbers(keyframes, table).to_numpy()
        assert (frames >= 0).all(), "people are found on the keyframes that are scored"
        return cls(frames, np.zeros_like(frames), table[BOX].to_numpy(float))

    def __getitem__(self, rows: np.ndarray) -> Boxes:
        return Boxes(self.frames[rows], self.classes[rows], self.corners[rows])

    def __len__(self) -> int:
        return len(self.frames)


@dataclass(frozen=True)
class Pairs:
    """Each detection beside each true item that it could claim. Only detections of one group compete."""

    detections: np.ndarray
    truths: np.ndarray
    groups: np.ndarray
    overlaps: np.ndarray

    @classmethod
    def of(cls, detections: Boxes, truth: Boxes, order: np.ndarray) -> Pairs:
        """Those of one frame and class. Detections are numbered by their place in `order`."""
        detected, true = (boxes.frames.astype(np.int64) << 20 | boxes.classes for boxes in (detections, truth))
        i, j, groups = pair_up(detected[order], true)
        return cls(i, j, groups, iou(detections.corners[order[i]], truth.corners[j]))


def best_overlap(boxes: Boxes, regions: Boxes, overlap: Overlap) -> np.ndarray:
    """Each box's greatest overlap with a region of its frame, whatever their classes."""
    i, j, _ = pair_up(boxes.frames, regions.frames)
    best = np.zeros(len(boxes))
    np.maximum.at(best, i, overlap(boxes.corners[i], regions.corners[j]))
    return best


def match(pairs: Pairs, detections: int, threshold: float, second_choice: bool) -> np.ndarray:
    """For each detection, numbered best first, the true item that it claims, or -1.

    Each wants the one that it overlaps most. If that is taken it is wrong, or with `second_choice`
    it tries the next.
    """
    close = np.flatnonzero(pairs.overlaps >= threshold)
    close = close[np.lexsort((-pairs.overlaps[close], pairs.detections[close]))]
    first_choice = np.diff(pairs.detections[close], prepend=-1) != 0
    # All groups take their turns together, so this loops over turns and not over boxes.
    turns = rank_within(pairs.groups[close[first_choice]])
    if second_choice:
        turns = turns[np.cumsum(first_choice) - 1]
    else:
        close = close[first_choice]
    claims, taken = np.full(detections, -1, np.int32), np.zeros(pairs.truths.max(initial=0) + 1, bool)
    for turn in np.split(close[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1]):
        free = turn[~taken[pairs.truths[turn]]]
        winners, best = np.unique(pairs.detections[free], return_index=True)
        claims[winners] = pairs.truths[free[best]]
        taken[claims[winners]] = True
    return claims
