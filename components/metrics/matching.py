"""Deciding which detections are right."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Boxes:
    """Parallel arrays. A person with two actions is two rows."""

    frames: np.ndarray
    classes: np.ndarray
    corners: np.ndarray  # (rows, 4)

    def __getitem__(self, rows: np.ndarray) -> "Boxes":
        return Boxes(self.frames[rows], self.classes[rows], self.corners[rows])


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union of (..., 4) boxes, with broadcasting."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    overlap = sides.clip(0).prod(axis=-1)
    union = (a[..., 2:] - a[..., :2]).prod(axis=-1) + (b[..., 2:] - b[..., :2]).prod(axis=-1) - overlap
    return np.divide(overlap, union, out=np.zeros_like(overlap, float), where=union > 0)


def rank_within(groups: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows share its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def match(truth: Boxes, detections: Boxes, threshold: float, second_choice: bool) -> np.ndarray:
    """Which detections, given best first, claim a true box of their frame and class.

    Each wants the true box that it overlaps most. If that is taken it is wrong, or with
    `second_choice` it tries the next.
    """
    class_count = max(truth.classes.max(initial=0), detections.classes.max(initial=0)) + 1
    groups = detections.frames * class_count + detections.classes
    claimants, targets = _pairs(groups, truth.frames * class_count + truth.classes)
    overlaps = iou(detections.corners[claimants], truth.corners[targets])
    close = np.flatnonzero(overlaps >= threshold)
    close = close[np.lexsort((-overlaps[close], claimants[close]))]
    if not second_choice:
        close = close[rank_within(claimants[close]) == 0]
    claimants, targets = claimants[close], targets[close]

    # All frames and classes take their turns together, so this loops over turns and not over boxes.
    contenders, contender_of_pair = np.unique(claimants, return_inverse=True)
    turns = rank_within(groups[contenders])[contender_of_pair]
    by_turn = np.argsort(turns, kind="stable")
    right, taken = np.zeros(len(groups), bool), np.zeros(len(truth.frames), bool)
    for pairs in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
        free = pairs[~taken[targets[pairs]]]
        winners, first_choice = np.unique(claimants[free], return_index=True)
        right[winners] = taken[targets[free[first_choice]]] = True
    return right


def _pairs(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with left[i] == right[j]."""
    order = np.argsort(right, kind="stable")
    first = np.searchsorted(right[order], left)
    counts = np.searchsorted(right[order], left, side="right") - first
    i = np.repeat(np.arange(len(left)), counts)
    return i, order[first[i] + np.arange(len(i)) - (np.cumsum(counts) - counts)[i]]
