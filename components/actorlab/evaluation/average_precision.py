"""The area under a precision-recall curve.

A rule sees only the right detections, best first: how many times each counts, and how many detections are kept once it
is. A second axis holds several weightings at once, as a bootstrap needs. The area is in true boxes.
"""

from collections.abc import Callable

import numpy as np

from actorlab.data.geometry import share

AreaRule = Callable[[np.ndarray, np.ndarray], np.ndarray]


def envelope(weights: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """VOC 2010 and AVA: each step in recall counts at the best precision from there on."""
    precision = share(weights.cumsum(axis=0), kept)
    return (np.maximum.accumulate(precision[::-1])[::-1] * weights).sum(axis=0)


def trapezoids(weights: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """ACT and MOC: trapezoids, starting from a precision of 1."""
    wrong = kept - weights.cumsum(axis=0)
    return ((1 - (share(wrong, kept - weights) + share(wrong, kept)) / 2) * weights).sum(axis=0)


def average_precision(rule: AreaRule, right: np.ndarray, truths: int) -> float:
    """`right` has the hits and misses of one class, best first."""
    hits = np.flatnonzero(right)
    return float(rule(np.ones(len(hits)), hits + 1) / truths)


def unanchored_ap(right: np.ndarray, truths: int) -> float:
    """CrowdDet: trapezoids from the first detection on, so even a perfect detector loses one step."""
    return average_precision(trapezoids, right, truths) - float(right[:1].sum() / truths)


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
