"""CrowdHuman's figures for a person detector, as CrowdDet computes them."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from actorlab.data.geometry import inside, iou
from actorlab.evaluation.average_precision import unanchored_ap
from actorlab.evaluation.matching import Boxes, Pairs, best_overlap, match
from actorlab.evaluation.ordering import best_first, rows_by_group

ABOVE_HALF = float(np.nextafter(0.5, 1))
FALSE_POSITIVES_PER_IMAGE = np.logspace(-2, 0, 9).round(4)
SCORE_THRESHOLDS = np.arange(10) / 10


def crowd_scores(truth: Boxes, ignored: Boxes, found: Boxes, scores: np.ndarray, images: int) -> dict[str, float]:
    """AP, the log-average miss rate, and the Jaccard index at its best score threshold."""
    claims, counted = claimed_people(truth, ignored, found, best_first(scores))
    right = claims[counted] >= 0
    excused, excused_truth = (best_overlap(boxes, ignored, inside) > 0.5 for boxes in (found, truth))

    by_image = zip(rows_by_group(found.frames, images), rows_by_group(truth.frames, images), strict=True)
    jaccard = np.array(
        [
            _jaccard(iou(found.corners[i, None], truth.corners[None, j]), scores[i], excused[i], excused_truth[j])
            for i, j in by_image
        ]
    )
    images_counted = np.maximum(1, np.isfinite(jaccard).sum(axis=0))
    return {
        "ap": unanchored_ap(right, len(truth)),
        "mmr": _log_average_miss_rate(right, len(truth), images),
        "ji": float((np.nansum(jaccard, axis=0) / images_counted).max()),
    }


def claimed_people(truth: Boxes, ignored: Boxes, found: Boxes, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the detections in this order: whom each claims or -1, and whether it counts. An ignore region excuses."""
    claims = match(Pairs.of(found, truth, order), len(order), ABOVE_HALF, second_choice=True)
    return claims, (claims >= 0) | (best_overlap(found, ignored, inside) <= 0.5)[order]


def _log_average_miss_rate(right: np.ndarray, truths: int, images: int) -> float:
    if not len(right):
        return 1.0
    reached = np.searchsorted(np.cumsum(~right) / images, FALSE_POSITIVES_PER_IMAGE).clip(max=len(right) - 1)
    missed = 1 - np.cumsum(right)[reached] / truths
    return float(missed.prod() ** (1 / len(missed)))


def _jaccard(overlaps: np.ndarray, scores: np.ndarray, excused: np.ndarray, excused_truth: np.ndarray) -> list[float]:
    """One image's index at each score threshold; NaN where it has neither people nor detections."""
    weights, indices = np.where(overlaps > 0.5, overlaps, 0), []
    for kept in scores > SCORE_THRESHOLDS[:, None]:
        i, j = linear_sum_assignment(weights[kept], maximize=True)
        matched = weights[kept][i, j] > 0
        spare = np.delete(~excused[kept], i[matched]).sum() + np.delete(~excused_truth, j[matched]).sum()
        indices.append(matched.sum() / (matched.sum() + spare) if matched.sum() + spare else np.nan)
    return indices
