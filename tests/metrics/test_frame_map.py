import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actorlab.components.data.dataset import BOX, Dataset, Manifest
from actorlab.components.data.importers.tubes import read_tubes
from actorlab.components.metrics.average_precision import envelope_ap, trapezoid_ap
from actorlab.components.metrics.matching import Boxes, iou, match, rank_within
from actorlab.components.metrics.protocols import PROTOCOLS, frame_map, score_ranked


def test_iou():
    others = np.array([[1, 0, 3, 2], [2, 2, 3, 3], [0, 0, 2, 2], [1, 1, 1, 1]])
    assert iou(np.array([0, 0, 2, 2]), others).tolist() == [1 / 3, 0, 1, 0]


def test_the_two_ap_rules():
    right = np.array([True, False, False, True, True])
    assert envelope_ap(right, 4) == pytest.approx((1 + 3 / 5 + 3 / 5) / 4)
    assert trapezoid_ap(right, 4) == pytest.approx((1 + (1 / 3 + 2 / 4) / 2 + (2 / 4 + 3 / 5) / 2) / 4)
    assert envelope_ap(right[:0], 4) == trapezoid_ap(right[:0], 4) == 0


def match_one_by_one(truth, detections, second_choice):
    taken, right = set(), []
    for frame, label, box in zip(detections.frames, detections.classes, detections.corners, strict=True):
        options = np.flatnonzero((truth.frames == frame) & (truth.classes == label))
        options = [n for n in options if not (second_choice and n in taken)]
        best = max(options, key=lambda n: iou(box, truth.corners[n]), default=None)
        right.append(best is not None and best not in taken and iou(box, truth.corners[best]) >= 0.5)
        taken |= {best} if right[-1] else set()
    return right


@given(st.integers(0, 10**6), st.integers(0, 25), st.integers(0, 40), st.booleans())
def test_matching_agrees_with_a_plain_loop(seed, truths, detected, second_choice):
    rng = np.random.default_rng(seed)

    def crowd(count):
        corners = rng.integers(0, 4, (count, 4)) + np.array([0, 0, 6, 6])
        return Boxes(rng.integers(0, 2, count), rng.integers(0, 2, count), corners.astype(float))

    truth, detections = crowd(truths), crowd(detected)
    assert match(truth, detections, 0.5, second_choice).tolist() == match_one_by_one(truth, detections, second_choice)


@pytest.fixture
def truth():
    """One person runs in video a. Video b is labelled empty."""
    classes = {"run": 1, "sit": 2}
    videos = pd.DataFrame({"video": ["a", "b"], "width": 10, "height": 10, "labelled": [list(classes)] * 2})
    keyframes = pd.DataFrame({"video": ["a", "b"], "seconds": 1.0})
    boxes = keyframes[:1].assign(x1=0.0, y1=0.0, x2=0.2, y2=0.9, actions=[["run"]])
    return Dataset(Manifest(source="test", classes=classes, multi_label=True), videos, keyframes, boxes)


def test_empty_keyframes_count_but_unlabelled_classes_do_not(truth):
    people, scores = truth.keyframes.assign(x1=0.0, y1=0.0, x2=0.2, y2=0.9), np.array([[0.5, 0.1], [0.9, 0.1]])
    result = frame_map(truth, people, scores, "ava-uncapped")
    assert (result.per_class, result.map) == ({"run": 0.5, "sit": None}, 0.5)
    masked = replace(truth, videos=truth.videos.assign(labelled=[["run", "sit"], ["sit"]]))
    assert frame_map(masked, people, scores, "ava-uncapped").map == 1


def test_no_proposals_score_nothing(truth):
    assert frame_map(truth, truth.boxes[:0], np.zeros((0, 2)), "jhmdb").per_class == {"run": 0, "sit": None}


def test_jhmdb_counts_both_end_pixels(truth):
    shifted = truth.boxes.assign(x1=0.09, x2=0.29)  # IoU 1.1 / 2.9, or with the end pixels 2.1 / 3.9
    assert [frame_map(truth, shifted, np.ones((1, 2)), name).map for name in ("ava-uncapped", "jhmdb")] == [0, 1]


def test_agrees_with_the_jhmdb_reference(shared):
    truth = read_tubes(shared / "data/jhmdb/JHMDB-GT.pkl", shared / "data/jhmdb/videos", 1).of_split("test")
    numbered = truth.keyframes.assign(frame=truth.keyframes.groupby("video").cumcount() + 1)
    people = pd.read_csv(shared / "scoring/jhmdb/pred.csv").merge(numbered, on=["video", "frame"])
    people[BOX] /= [320, 240, 320, 240]
    per_class = [
        frame_map(truth, rows, np.tile(rows[["score"]], len(truth.classes)), "jhmdb").per_class[name]
        for name, rows in people.groupby("class")
    ]
    expected = json.loads((shared / "scoring/jhmdb/expected.json").read_text())
    assert np.mean(per_class) == pytest.approx(expected["map"], abs=1e-5)


def test_agrees_with_the_ava_reference_once_capped(shared):
    label_map = (shared / "data/ava/ava_action_list_v2.2_for_activitynet_2019.pbtxt").read_text()
    names = {int(number): name for name, number in re.findall(r'name: "(.*)"\s+id: (\d+)', label_map)}
    columns = ["video", "seconds", *BOX, "action", "score"]
    truth, found = (pd.read_csv(shared / f"scoring/ava/{name}.csv", names=columns) for name in ("gt", "pred"))
    keyframes = pd.MultiIndex.from_frame(truth[columns[:2]].drop_duplicates())

    def boxes(table):
        frames = keyframes.get_indexer(pd.MultiIndex.from_frame(table[columns[:2]]))
        classes = pd.Index(names).get_indexer(table.action)
        return Boxes(frames, classes, table[BOX].to_numpy())[(frames >= 0) & (classes >= 0)]

    found = boxes(found.sort_values("score", ascending=False))
    found = found[(rank_within(found.frames) < 50) & (found.corners[:, 2:] > found.corners[:, :2]).all(axis=1)]
    scores = score_ranked(boxes(truth), found, list(names.values()), PROTOCOLS["ava-uncapped"])
    expected = json.loads((shared / "scoring/ava/expected.json").read_text())
    assert scores.map == pytest.approx(expected["map"], abs=1e-9)
