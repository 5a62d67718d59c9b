from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from actorlab.data.dataset import Dataset, Manifest
from actorlab.evaluation.predictions import frame_map


@pytest.fixture
def truth():
    """One person runs in video a. Video b is labelled empty."""
    classes = {"run": 1, "sit": 2}
    videos = pd.DataFrame({"video": ["a", "b"], "width": 10, "height": 10, "labelled": [list(classes)] * 2})
    keyframes = pd.DataFrame({"video": ["a", "b"], "seconds": 1.0})
    boxes = keyframes[:1].assign(x1=0.0, y1=0.0, x2=0.2, y2=0.9, actions=[["run"]])
    return Dataset(Manifest(sources=("test",), classes=classes, multi_label=True), videos, keyframes, boxes)


def test_empty_keyframes_count_but_unlabelled_classes_do_not(truth):
    people, scores = truth.keyframes.assign(x1=0.0, y1=0.0, x2=0.2, y2=0.9), np.array([[0.5, 0.1], [0.9, 0.1]])
    result = frame_map(truth, people, scores, "ava-uncapped")
    assert (result.per_class, result.map) == ({"run": 0.5}, 0.5)
    masked = replace(truth, videos=truth.videos.assign(labelled=[["run", "sit"], ["sit"]]))
    assert frame_map(masked, people, scores, "ava-uncapped").map == 1


def test_no_proposals_score_nothing(truth):
    assert frame_map(truth, truth.boxes[:0], np.zeros((0, 2)), "jhmdb").per_class == {"run": 0}


def test_jhmdb_counts_both_end_pixels(truth):
    shifted = truth.boxes.assign(x1=0.09, x2=0.29)  # IoU 1.1 / 2.9, or with the end pixels 2.1 / 3.9
    assert [frame_map(truth, shifted, np.ones((1, 2)), name).map for name in ("ava-uncapped", "jhmdb")] == [0, 1]


def test_ignore_regions_and_unlabelled_people_excuse_a_detection(truth):
    people, scores = truth.keyframes.assign(x1=0.0, y1=0.0, x2=0.2, y2=0.9), np.array([[0.5, 0.1], [0.9, 0.1]])
    region = truth.keyframes.assign(x1=0.0, y1=0.0, x2=1.0, y2=1.0)
    assert frame_map(replace(truth, ignored=region), people, scores, "ava").map == 1
    for actions, expected in ((None, 1), ([], 0.5)):
        boxes = people.assign(actions=[["run"], actions])
        assert frame_map(replace(truth, boxes=boxes), people, scores, "ava").map == expected


def test_hie_is_the_mean_of_three_thresholds(truth):
    shorter = truth.boxes.assign(y2=0.9 * 0.7)
    figures = frame_map(truth, shorter, np.ones((1, 2)), "hie").as_json()
    assert (figures["map_at"], figures["map"]) == ({"0.5": 1, "0.6": 1, "0.75": 0}, pytest.approx(2 / 3))
