"""The area under a precision-recall curve. Both rules take the hits and misses of one class, best first."""

import numpy as np


def envelope_ap(right: np.ndarray, truths: int) -> float:
    """VOC 2010 and AVA: each step in recall counts at the best precision from there on."""
    best_from_here = np.maximum.accumulate(_precision(right)[::-1])[::-1]
    return float(best_from_here[right].sum() / truths)


def trapezoid_ap(right: np.ndarray, truths: int) -> float:
    """ACT and MOC: trapezoids, starting from a precision of 1."""
    precision = np.concatenate([[1.0], _precision(right)])
    return float((precision[:-1] + precision[1:])[right].sum() / 2 / truths)


def _precision(right: np.ndarray) -> np.ndarray:
    return np.cumsum(right) / np.arange(1, len(right) + 1)
