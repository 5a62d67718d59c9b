import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

from actorlab.data.geometry import iou
from actorlab.evaluation.detections import crowdhuman_metrics
from actorlab.evaluation.matching import Boxes, argsort_descending
from actorlab.evaluation.protocols import (
    PROTOCOLS,
    average_precision,
    interpolated_area,
    match_frames,
    trapezoidal_area,
    video_map,
)

seeds = st.integers(0, 10**6)


def crowded_boxes(rng, count):
    """On a small grid, so that overlaps tie and land exactly on thresholds."""
    return (rng.integers(0, 5, (count, 4)) + np.array([0, 0, 4, 4])).astype(float)


def test_worked_examples():
    others = np.array([[1, 0, 3, 2], [2, 2, 3, 3], [0, 0, 2, 2], [1, 1, 1, 1]])
    assert iou(np.array([0, 0, 2, 2]), others).tolist() == [1 / 3, 0, 1, 0]
    right = np.array([True, False, False, True, True])
    assert average_precision(interpolated_area, right, 4) == pytest.approx((1 + 3 / 5 + 3 / 5) / 4)
    assert average_precision(trapezoidal_area, right, 4) == pytest.approx(
        (1 + (1 / 3 + 2 / 4) / 2 + (2 / 4 + 3 / 5) / 2) / 4
    )


@given(st.lists(st.sampled_from([0, -0.0, 0.25, 0.5, 0.5 + 1e-16, -3, -2, 1e-300])))
def test_ties_keep_their_order(scores):
    assert argsort_descending(np.array(scores, float)).tolist() == sorted(range(len(scores)), key=lambda n: -scores[n])


@pytest.mark.parametrize("protocol", PROTOCOLS)
@given(seeds, st.integers(0, 25), st.integers(0, 150))
def test_frame_map(protocol, seed, truths, detected):
    rng = np.random.default_rng(seed)
    truth, found = (Boxes(*rng.integers(0, [[2], [3]], (2, n)), crowded_boxes(rng, n)) for n in (truths, detected))
    scores = rng.integers(0, 100, detected) / 100
    expected = reference.frame_aps(
        list(zip(truth.frames, truth.classes, truth.corners.tolist(), strict=True)),
        list(zip(found.frames, found.classes, found.corners.tolist(), scores, strict=True)),
        protocol,
    )
    assert match_frames(truth, found, scores, [0, 1, 2], PROTOCOLS[protocol]).metrics().per_class == pytest.approx(
        expected
    )


@given(seeds, st.integers(1, 5), st.integers(1, 10))
def test_video_map(seed, truths, detected):
    rng = np.random.default_rng(seed)

    def tubes(count):
        spans = [range(rng.integers(1, 3), rng.integers(3, 7)) for _ in range(count)]
        return [(rng.integers(2), {frame: [0, 0, 9, 9] + rng.random(4) * 2 for frame in span}) for span in spans]

    def rows(tubes):
        table = [
            (video, 0, n, frame, -n, *box) for n, (video, boxes) in enumerate(tubes) for frame, box in boxes.items()
        ]
        return pd.DataFrame(table, columns=["video", "class", "track", "frame", "score", "x1", "y1", "x2", "y2"])

    truth, found = tubes(truths), tubes(detected)
    metrics = video_map(rows(truth), rows(found), ["a"])

    def expected(threshold):
        right = reference.matches(truth, found, reference.tube_overlap, threshold, second_choice=True)
        return reference.average_precision(right, truths, envelope=False)

    overall = np.mean([expected(step / 20) for step in range(10, 20)])
    assert metrics["map_at"] == pytest.approx({f"{t}": expected(t) for t in (0.2, 0.5, 0.75)} | {"0.5:0.95": overall})
    assert metrics["map"] == pytest.approx(expected(0.5))


def test_crowddets_worked_example():
    """Four people; in order of score a hit, a box in an ignore region, a hit, a miss and a hit."""

    def at(*lefts):
        return Boxes(*np.zeros((2, len(lefts)), int), np.array([[x, 0, x + 5, 9] for x in lefts], float))

    metrics = crowdhuman_metrics(
        at(0, 10, 20, 30), at(50), at(0, 50, 10, 70, 20), np.array([0.9, 0.8, 0.7, 0.6, 0.5]), 1
    )
    assert metrics == pytest.approx({"ap": 0.427083, "mmr": 0.5, "ji": 3 / 5}, abs=1e-6)
