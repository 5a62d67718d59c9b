"""The area under a precision-recall curve. Each rule takes the hits and misses of one class, best first."""

import numpy as np


def envelope_ap(right: np.ndarray, truths: int) -> float:
    """VOC 2010 and AVA: each step in recall counts at the best precision from there on."""
    hits = np.flatnonzero(right)
    precision = np.arange(1, len(hits) + 1) / (hits + 1)
    return float(np.maximum.accumulate(precision[::-1]).sum() / truths)


def trapezoid_ap(right: np.ndarray, truths: int) -> float:
    """ACT and MOC: trapezoids, starting from a precision of 1."""
    precision = np.append(1.0, np.cumsum(right) / np.arange(1, len(right) + 1))
    return float((precision[:-1] + precision[1:])[right].sum() / 2 / truths)


def unanchored_ap(right: np.ndarray, truths: int) -> float:
    """CrowdDet: trapezoids from the first detection on, so even a perfect detector loses one step."""
    return trapezoid_ap(right, truths) - float(right[:1].sum() / truths)
