"""Stable orders of millions of rows. NumPy's own stable sort is many times slower than its plain one."""

import numpy as np
import pandas as pd


def stable_order(keys: np.ndarray) -> np.ndarray:
    """The order of non-negative 31-bit integers."""
    assert keys.max(initial=0) < 2**31
    return _order_by_high_bits(keys.astype(np.int64) << 32)


def best_first(scores: np.ndarray) -> np.ndarray:
    """By descending score; equal scores stay in their given order."""
    keys = np.subtract(0.0, scores, dtype=np.float64).view(np.int64)
    np.bitwise_xor(keys, 2**63 - 1, out=keys, where=keys < 0)  # now the integers sort as the floats do
    order = _order_by_high_bits(keys)
    ranked = scores[order]
    if (ranked[1:] > ranked[:-1]).any():  # some differ only in their low bits; nearly sorted, this is quick
        return order[np.argsort(-ranked, kind="stable")]
    return order


def _order_by_high_bits(keys: np.ndarray) -> np.ndarray:
    """A plain sort in place, with each row's position written over its key's low bits."""
    low_bits = 2 ** len(keys).bit_length() - 1
    keys &= ~low_bits
    keys |= np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    keys &= low_bits
    return keys


def rank_within(groups: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows share its group. Groups are numbered from 0, with few gaps."""
    sizes = np.bincount(groups).astype(np.int32)
    ranks = np.empty(len(groups), np.int32)
    firsts = np.cumsum(sizes, dtype=np.int32) - sizes
    ranks[stable_order(groups)] = np.arange(len(groups), dtype=np.int32) - np.repeat(firsts, sizes)
    return ranks


def rows_by_group(groups: np.ndarray, count: int) -> list[np.ndarray]:
    """The rows of each of `count` groups, in their given order."""
    return np.split(stable_order(groups), np.cumsum(np.bincount(groups, minlength=count))[:-1])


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
