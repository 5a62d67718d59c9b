import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import nms

from actorlab.data.geometry import iou
from actorlab.models.detection.ensemble import fuse_boxes, fuse_tables
from actorlab.models.detection.rcnn.heads import set_nms


def crowd(seed, count):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 30, (count, 2))
    return np.column_stack([corners, corners + rng.uniform(8, 14, (count, 2)), rng.uniform(0.01, 1, count)])


def suppressed(rows, sets):
    rows = torch.tensor(rows, dtype=torch.float64).reshape(-1, 5)
    return set_nms(rows[:, :4], rows[:, 4], torch.tensor(sets), 0.5).tolist()


def test_set_nms_by_hand():
    rows = [[0, 0, 10, 10, 0.9], [1, 0, 11, 10, 0.8], [0, 1, 10, 11, 0.7]]
    assert suppressed(rows, [0, 0, 1]) == [0, 1]
    assert suppressed(rows, [0, 1, 1]) == [0]
    # The last box's own set does not suppress it, but a box of another set does.
    assert suppressed([[0, 0, 10, 10, 0.9], [5, 0, 15, 10, 0.8], [2, 0, 12, 10, 0.7]], [0, 1, 1]) == [0, 1]


def test_a_long_chain_alternates():
    assert suppressed([[3 * n, 0, 3 * n + 10, 10, 1 - n / 400] for n in range(300)], range(300)) == [*range(0, 300, 2)]


@given(st.integers(0, 1000), st.sampled_from([0, 1, 7, 40, 300]))
def test_set_nms_is_the_greedy_loop(seed, count):
    rows, sets, kept = crowd(seed, count), np.arange(count) // 2, []
    overlaps = iou(rows[:, None, :4], rows[None, :, :4])
    for box in np.argsort(-rows[:, 4]):
        if all(overlaps[box, other] <= 0.5 or sets[box] == sets[other] for other in kept):
            kept.append(box)
    assert suppressed(rows, sets) == kept
    assert suppressed(rows, range(count)) == nms(torch.tensor(rows[:, :4]), torch.tensor(rows[:, 4]), 0.5).tolist()


def test_fusion_by_hand():
    first, second = np.array([[0, 0, 10, 10, 0.9], [50, 0, 60, 10, 0.8]]), np.array([[1, 0, 11, 10, 0.6]])
    assert fuse_boxes([first, second], [1, 1], 0.55) == pytest.approx(
        np.array([[0.4, 0, 10.4, 10, 0.75], [50, 0, 60, 10, 0.4]])
    )
    assert fuse_boxes([first, second], [1, 3], 0.55) == pytest.approx(
        np.array([[2 / 3, 0, 10 + 2 / 3, 10, 0.675], [50, 0, 60, 10, 0.2]])
    )


def test_fusion_keeps_an_overlapping_pair_whichever_each_member_prefers():
    first = np.array([[0, 0, 10, 10, 0.99], [2, 0, 12, 10, 0.6]])
    second = np.array([[2, 0, 12, 10, 0.9], [0, 0, 10, 10, 0.6]])
    assert fuse_boxes([first, second], [1, 1], 0.55) == pytest.approx(
        np.array([[0, 0, 10, 10, 0.795], [2, 0, 12, 10, 0.75]])
    )


def test_a_low_scoring_set_member_does_not_split_a_person_in_two():
    first, second = np.array([[0, 0, 10, 10, 0.9]]), np.array([[1, 0, 11, 10, 0.9], [0, 0, 10, 10, 0.02]])
    assert fuse_boxes([first, second], [1, 1], 0.55)[:, 4] == pytest.approx([0.9, 0.01])


@given(st.integers(0, 1000), st.integers(0, 30), st.integers(0, 30))
def test_fusion_loses_no_vote_and_merges_no_two_boxes_of_a_member(seed, count, other_count):
    rows, others = crowd(seed, count), crowd(seed + 1, other_count)
    fused = fuse_boxes([rows, others], [2, 1], 0.55)
    assert max(count, other_count) <= len(fused) <= count + other_count
    assert 3 * fused[:, 4].sum() == pytest.approx(2 * rows[:, 4].sum() + others[:, 4].sum())
    assert fuse_boxes([rows, rows, rows], [1, 2, 3], 0.55) == pytest.approx(rows[np.argsort(-rows[:, 4])])


def test_tables_fuse_within_a_keyframe():
    def table(*moments):
        rows = [(*moment, 0.0, 0.0, 0.5, 0.5, 0.8) for moment in moments]
        return pd.DataFrame(rows, columns=["video", "seconds", "x1", "y1", "x2", "y2", "score"])

    fused = fuse_tables([table(("b", 1.0), ("a", 1.0)), table(("a", 2.0), ("b", 1.0))], [1, 1], 0.55)
    assert fused[["video", "seconds", "score"]].to_numpy().tolist() == [["a", 1, 0.4], ["a", 2, 0.4], ["b", 1, 0.8]]
    assert fuse_tables([table(("a", 1.0))[:0], table(("a", 1.0))], [1, 1], 0.55).score.tolist() == [0.4]
