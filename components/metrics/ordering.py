"""Stable orders of millions of rows. NumPy's own stable sort is many times slower than its plain one."""

import numpy as np
import pandas as pd


def stable_order(keys: np.ndarray) -> np.ndarray:
    """The order of non-negative 31-bit integers: a plain sort, with each row's position in the low bits."""
    assert keys.max(initial=0) < 2**31
    packed = keys.astype(np.int64) << 32
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 2**32 - 1
    return packed


def best_first(scores: np.ndarray) -> np.ndarray:
    """By descending score; equal scores stay in their given order."""
    order = np.argsort(-scores)
    ranked = scores[order]
    steps = ranked[1:] != ranked[:-1]
    if steps.all():
        return order
    levels = np.empty(len(scores), np.int32)
    levels[order] = np.append(0, np.cumsum(steps, dtype=np.int32))
    return stable_order(levels)


def rank_within(groups: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows share its group. Groups are numbered from 0, with few gaps."""
    sizes = np.bincount(groups).astype(np.int32)
    ranks = np.empty(len(groups), np.int32)
    firsts = np.cumsum(sizes, dtype=np.int32) - sizes
    ranks[stable_order(groups)] = np.arange(len(groups), dtype=np.int32) - np.repeat(firsts, sizes)
    return ranks


def pair_up(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every (i, j) with left[i] == right[j], by i and then by j, and a small number for the value that they share."""
    group_of_right, values = pd.factorize(right)
    groups = pd.Index(values).get_indexer(left)
    matched = np.flatnonzero(groups >= 0)
    sizes = np.bincount(group_of_right, minlength=len(values))
    counts = sizes[groups[matched]]
    i = np.repeat(matched, counts)
    nth = np.arange(len(i)) - np.repeat(np.cumsum(counts) - counts, counts)
    return i, stable_order(group_of_right)[(np.cumsum(sizes) - sizes)[groups[i]] + nth], groups[i]
