"""Greedy matching of detections to ground truth, and the sorts that make it fast on millions of rows.

The stable sorts here are built on NumPy's plain sort, because its own stable sort is many times slower.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from actorlab.data.geometry import iou
from actorlab.data.tables import BOX, keyframe_indices

Overlap = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Boxes:
    """Boxes as parallel arrays of frame, class and corners. A person with two actions is two rows."""

    frames: np.ndarray
    classes: np.ndarray
    corners: np.ndarray  # (rows, 4)

    @classmethod
    def from_table(cls, keyframes: pd.DataFrame, table: pd.DataFrame) -> Boxes:
        """Return a table's boxes as class 0, with their keyframes' rows in `keyframes` as frames."""
        frames = keyframe_indices(keyframes, table).to_numpy()
        assert (frames >= 0).all(), "people are found on the keyframes that are scored"
        return cls(frames, np.zeros_like(frames), table[BOX].to_numpy(float))

    def __getitem__(self, rows: np.ndarray) -> Boxes:
        return Boxes(self.frames[rows], self.classes[rows], self.corners[rows])

    def __len__(self) -> int:
        return len(self.frames)


@dataclass(frozen=True)
class Pairs:
    """Every pair of a detection and a true box or tube that it could match, with their overlap.

    Only detections of the same group, such as one frame and class, compete with each other.
    """

    detections: np.ndarray
    truths: np.ndarray
    groups: np.ndarray
    overlaps: np.ndarray

    @classmethod
    def of(cls, detections: Boxes, truth: Boxes, order: np.ndarray) -> Pairs:
        """Pair the boxes that share a frame and a class. Detections are numbered by their position in `order`."""
        detected, true = (boxes.frames.astype(np.int64) << 20 | boxes.classes for boxes in (detections, truth))
        i, j, groups = join_indices(detected[order], true)
        return cls(i, j, groups, iou(detections.corners[order[i]], truth.corners[j]))


def max_overlap(boxes: Boxes, regions: Boxes, overlap: Overlap) -> np.ndarray:
    """Return each box's greatest overlap with a region on its frame, whatever their classes."""
    i, j, _ = join_indices(boxes.frames, regions.frames)
    best = np.zeros(len(boxes))
    np.maximum.at(best, i, overlap(boxes.corners[i], regions.corners[j]))
    return best


def match(pairs: Pairs, detections: int, threshold: float, second_choice: bool) -> np.ndarray:
    """Return the index of the true item that each detection matches, or -1. Detections are numbered best first.

    Each takes the item that it overlaps most, if that is by `threshold` or more. If a better detection has taken the
    item, it is a false positive or, with `second_choice`, tries the next item.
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
    matched, taken = np.full(detections, -1, np.int32), np.zeros(pairs.truths.max(initial=0) + 1, bool)
    for turn in np.split(close[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1]):
        free = turn[~taken[pairs.truths[turn]]]
        winners, best = np.unique(pairs.detections[free], return_index=True)
        matched[winners] = pairs.truths[free[best]]
        taken[matched[winners]] = True
    return matched


def stable_argsort(keys: np.ndarray) -> np.ndarray:
    """Return the stable ascending order of non-negative 31-bit integers."""
    assert keys.max(initial=0) < 2**31
    return _order_by_high_bits(keys.astype(np.int64) << 32)


def argsort_descending(scores: np.ndarray) -> np.ndarray:
    """Return the order by descending score. Equal scores keep their given order."""
    keys = np.subtract(0.0, scores, dtype=np.float64).view(np.int64)
    np.bitwise_xor(keys, 2**63 - 1, out=keys, where=keys < 0)  # now the integers sort as the floats do
    order = _order_by_high_bits(keys)
    ranked = scores[order]
    if (ranked[1:] > ranked[:-1]).any():  # some differ only in their low bits; nearly sorted, this is quick
        return order[np.argsort(-ranked, kind="stable")]
    return order


def _order_by_high_bits(keys: np.ndarray) -> np.ndarray:
    """Argsort by a plain sort in place, with each row's position written over its key's low bits."""
    low_bits = 2 ** len(keys).bit_length() - 1
    keys &= ~low_bits
    keys |= np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    keys &= low_bits
    return keys


def rank_within(groups: np.ndarray) -> np.ndarray:
    """Return, for each row, how many earlier rows share its group. Groups are numbered from 0, with few gaps."""
    sizes = np.bincount(groups).astype(np.int32)
    ranks = np.empty(len(groups), np.int32)
    firsts = np.cumsum(sizes, dtype=np.int32) - sizes
    ranks[stable_argsort(groups)] = np.arange(len(groups), dtype=np.int32) - np.repeat(firsts, sizes)
    return ranks


def rows_by_group(groups: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the rows of each of `count` groups, in their given order."""
    return np.split(stable_argsort(groups), np.cumsum(np.bincount(groups, minlength=count))[:-1])


def join_indices(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return every (i, j) with left[i] == right[j], sorted by i and then j, and a group number for each pair."""
    group_of_right, values = pd.factorize(right)
    groups = pd.Index(values).get_indexer(left)
    matched = np.flatnonzero(groups >= 0)
    sizes = np.bincount(group_of_right, minlength=len(values))
    counts = sizes[groups[matched]]
    i = np.repeat(matched, counts)
    nth = np.arange(len(i)) - np.repeat(np.cumsum(counts) - counts, counts)
    return i, stable_argsort(group_of_right)[(np.cumsum(sizes) - sizes)[groups[i]] + nth], groups[i]
