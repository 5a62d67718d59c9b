import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from tiny import save_random_detector

from actorlab.components.data.tables import BOX
from actorlab.components.detection import proposals
from actorlab.components.detection.hub import DetectorSettings, HubDetector
from actorlab.components.detection.proposals import ProposeSettings, make_proposals
from actorlab.components.errors import UserError
from actorlab.components.metrics.matching import iou


def propose(prepared, folder, **detector):
    settings = ProposeSettings(every=3, detector={"model": str(folder / "detector"), "threshold": 0.5, **detector})
    return make_proposals(prepared.dataset.of_split("val"), prepared.entries, settings, folder / "kept")


def test_each_video_is_detected_once(prepared, tmp_path, monkeypatch):
    save_random_detector(tmp_path / "detector")
    first = propose(prepared, tmp_path, max_people=2)
    assert first.people.groupby(["video", "seconds"]).size().tolist() == [2] * 4
    monkeypatch.delattr(proposals, "HubDetector")
    pd.testing.assert_frame_equal(propose(prepared, tmp_path, max_people=2).people, first.people)


def test_new_weights_are_noticed_and_nobody_found_is_no_box(prepared, tmp_path):
    save_random_detector(tmp_path / "detector")
    assert len(propose(prepared, tmp_path).people) == 12
    shutil.rmtree(tmp_path / "detector")
    save_random_detector(tmp_path / "detector", labels=("dog", "person"))
    found = propose(prepared, tmp_path)
    assert (len(found.keyframes), len(found.people)) == (4, 0)


def test_imported_proposals(prepared, tmp_path):
    dataset, settings = prepared.dataset.of_split("val"), ProposeSettings(boxes="imported")
    boxes = dataset.boxes.groupby("video").head(2).assign(score=[0.9, 0.5, 0.1, 0.2])
    found = make_proposals(replace(dataset, proposals=boxes), prepared.entries, settings, tmp_path)
    assert (len(found.keyframes), found.people.score.tolist()) == (12, [0.9])
    with pytest.raises(UserError, match="No proposals were imported for train-05"):
        make_proposals(replace(dataset, proposals=boxes[:2]), prepared.entries, settings, tmp_path)


def test_a_detector_that_knows_no_people(prepared, tmp_path):
    save_random_detector(tmp_path / "detector", labels=("cat", "dog"))
    with pytest.raises(UserError, match="no class called person"):
        propose(prepared, tmp_path)


@pytest.mark.slow
def test_detr_finds_real_pedestrians(shared, store):
    video = store(shared / "data/pets2009/S2L1.avi")
    labels = np.loadtxt(shared / "data/pets2009/gt.txt", delimiter=",")
    frames = np.array([601, 701])
    found = HubDetector(DetectorSettings(short_side=576)).detect(video, video.timeline.starts[frames - 1])
    for frame, boxes in zip(frames, found, strict=True):
        left, top, width, height = labels[labels[:, 0] == frame, 2:6].T
        truth = np.column_stack([left, top, left + width, top + height]) / [768, 576, 768, 576]
        assert (iou(truth[:, None], boxes[None, :, : len(BOX)]).max(axis=1) > 0.5).mean() > 0.7
