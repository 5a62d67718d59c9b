import pandas as pd
import pytest

from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.evaluation.detections import DetectionMatches, DetectionMetrics


def boxes(*rows):
    """Each row is a left edge, a height and a score. Every box is 0.1 wide."""
    table = [("hall", 0.0, left, 0.0, left + 0.1, height, score) for left, height, score in rows]
    return pd.DataFrame(table, columns=[*KEYFRAME, *BOX, "score"])


# A pair who overlap by 2/3, and someone small, in a picture 100 pixels high.
TRUTH = Dataset(
    Manifest(sources=(), classes={}, multi_label=True),
    pd.DataFrame({"video": ["hall"], "height": [100]}),
    pd.DataFrame({"video": "hall", "seconds": [0.0, 1.0]}),
    boxes((0, 0.8, 1), (0.02, 0.8, 1), (0.5, 0.2, 1)),
    ignored=boxes((0.9, 1, 1)),
)


def test_metrics_of_a_worked_example():
    found = boxes((0.9, 0.5, 0.95), (0, 0.8, 0.9), (0.3, 0.5, 0.2), (0.5, 0.2, 0.8), (0.7, 0.5, 0.4), (0.3, 0.9, 0.3))
    matches = DetectionMatches.of(TRUTH, found)
    assert matches.curve().to_numpy()[:3].ravel() == pytest.approx(
        [0.9, 1, 1 / 3, 0, 0.8, 1, 2 / 3, 0, 0.4, 2 / 3, 2 / 3, 0.5]
    )
    assert matches.best_threshold() == pytest.approx(0.6)
    metrics = DetectionMetrics(matches, 0.6).details
    # CrowdDet's AP starts at the first detection, so it loses one step of recall.
    expected = {"ap": 1 / 3, "mmr": 1 / 3, "ji": 2 / 3, "precision": 1, "recall": 2 / 3}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert matches.ap == metrics["ap"]
    alone, pair = {"people": 1, "recall": 1}, {"people": 2, "recall": 0.5}
    assert metrics["by_occlusion"] == {"under 0.1": alone, "0.5 and over": pair}
    assert metrics["by_height"] == {"under 40": alone, "80 to 160": pair}


def test_a_threshold_cannot_part_equal_scores():
    assert DetectionMatches.of(TRUTH, boxes((0, 0.8, 1), (0.3, 0.5, 1))).best_threshold() == 0.5


def test_nobody_found():
    matches = DetectionMatches.of(TRUTH, boxes((0, 1, 1))[:0])
    summary = DetectionMetrics(matches, matches.best_threshold()).summary
    assert summary == {"ap": 0, "mmr": 1, "ji": 0, "threshold": 0.5, "precision": 0, "recall": 0}
