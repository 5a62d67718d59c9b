import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from tiny import detector_task, save_random_detector

from actorlab.core.errors import UserError
from actorlab.data.geometry import iou
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.models.detection import sources
from actorlab.models.detection.detector import HubDetector
from actorlab.models.detection.proposals import ProposalSources, Proposer, ProposeSettings
from actorlab.video.store import StoreSettings

HUB = {"members": {"detr": {"model": "detector"}}, "every": 3, "threshold": 0.5}
FILE = {"members": {"theirs": {"file": "boxes.csv"}}}


@pytest.fixture
def propose(prepared, tmp_path):
    def propose(split="val", data=prepared, **fields):
        settings = ProposeSettings(**fields)
        return Proposer(
            data, ProposalSources.from_settings(settings, {}, tmp_path, tmp_path / "kept"), settings
        ).proposals(split, StoreSettings())

    return propose


def write_boxes(path, boxes, **options):
    boxes.assign(action="")[[*KEYFRAME, *BOX, "action", "score"]].to_csv(
        path, index=False, **{"header": False} | options
    )


def test_each_video_is_detected_once(propose, tmp_path, monkeypatch):
    save_random_detector(tmp_path / "detector")
    first = propose(**HUB, max_people=2)
    assert first.people.groupby(KEYFRAME).size().tolist() == [2] * 4
    monkeypatch.delattr(sources, "load_detector")
    pd.testing.assert_frame_equal(propose(**HUB, max_people=2).people, first.people)


def test_new_weights_are_noticed_and_nobody_found_is_no_box(propose, tmp_path):
    save_random_detector(tmp_path / "detector")
    assert len(propose(**HUB).people) == 12
    shutil.rmtree(tmp_path / "detector")
    save_random_detector(tmp_path / "detector", labels=("dog", "person"))
    found = propose(**HUB)
    assert (len(found.keyframes), len(found.people)) == (4, 0)


def test_the_threshold_comes_from_validation_alone(propose, prepared, tmp_path):
    """The false boxes score 0.6 on validation. On the test split, a threshold of 0.85 would be best."""
    right = prepared.dataset.boxes.assign(score=0.9)
    wrong = right.assign(y1=0.0, y2=0.01, score=np.where(right.video.str.startswith("test"), 0.8, 0.6))
    write_boxes(tmp_path / "boxes.csv", pd.concat([right, wrong]))
    assert set(propose(**FILE).people.score) == {0.9}
    assert set(propose("test", **FILE).people.score) == {0.9, 0.8}


def test_a_file_is_fused_by_weight_but_is_left_out_of_the_ensemble(propose, prepared, tmp_path):
    save_random_detector(tmp_path / "detector")
    rounded = prepared.dataset.boxes.assign(score=1.0, seconds=lambda boxes: boxes.seconds + 0.0004)
    write_boxes(tmp_path / "boxes.csv", rounded, header=True, sep=";")
    found = propose(members=HUB["members"] | {"theirs": {"file": "boxes.csv", "weight": 3}})
    assert found.people.score.tolist() == [0.75] * len(prepared.dataset.of_split("val").boxes)
    assert (found.card.origin, list(found.card.ensemble.members)) == ("detr + theirs", ["detr"])
    assert found.card.ensemble == propose(members=HUB["members"]).card.ensemble


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x2": 640}, "not in fractions"),
        ({"x2": -1}, "inverted"),
        ({"score": 87}, "not between 0 and 1"),
        ({"seconds": 900.5}, "no row on a keyframe of 2 videos, such as train-04"),
    ],
)
def test_bad_files(propose, prepared, tmp_path, change, message):
    write_boxes(tmp_path / "boxes.csv", prepared.dataset.boxes.assign(**{"score": 1.0} | change))
    with pytest.raises(UserError, match=message):
        propose(**FILE)


def test_a_file_can_say_that_a_video_had_nobody(propose, tmp_path):
    (tmp_path / "boxes.csv").write_text("train-04,0.5,0.1,0.1,0.2,0.3,,0.9\ntrain-05,0.5\n")
    assert propose(**FILE, threshold=0.5).people.video.tolist() == ["train-04"]


def test_imported_proposals(propose, prepared):
    boxes = prepared.dataset.of_split("val").boxes.groupby("video").head(2).assign(score=[0.9, 0.5, 0.1, 0.2])
    whole, partial = (
        replace(prepared, dataset=replace(prepared.dataset, proposals=rows)) for rows in (boxes, boxes[:2])
    )
    found = propose(data=whole, boxes="imported", threshold=0.8)
    assert (len(found.keyframes), found.people.score.tolist(), found.card.ensemble) == (12, [0.9], None)
    with pytest.raises(UserError, match="No proposals were imported for train-05"):
        propose(data=partial, boxes="imported")


def test_a_detector_is_not_scored_on_videos_that_it_trained_on(propose, prepared, tmp_path):
    task, _ = detector_task(prepared)
    task.save(task.build_model(), tmp_path / "detector")
    videos = prepared.dataset.videos.assign(split=["val"] + ["train"] * 7)
    other_store = {video: entry.with_name(f"{entry.name}+other") for video, entry in prepared.entries.items()}
    resplit = replace(prepared, dataset=replace(prepared.dataset, videos=videos), entries=other_store)
    with pytest.raises(UserError, match="was trained on 1 of the val videos"):
        detector_task(resplit, start=tmp_path / "detector")
    with pytest.raises(UserError, match="not the folder of a trained detector"):
        detector_task(prepared, start=tmp_path)
    with pytest.raises(UserError, match="detr was trained on 1 of the val videos, such as train-00"):
        propose(data=resplit, **HUB)


def test_no_member_and_a_member_that_knows_no_people(propose, tmp_path):
    save_random_detector(tmp_path / "detector", labels=("cat", "dog"))
    with pytest.raises(UserError, match="no class called person"):
        propose(**HUB)
    with pytest.raises(UserError, match="no detector to propose with"):
        propose(members={"detr": {"model": "detector", "weight": 0}})


@pytest.mark.slow
def test_detr_finds_real_pedestrians(shared, store):
    video = store(shared / "data/pets2009/S2L1.avi")
    labels = np.loadtxt(shared / "data/pets2009/gt.txt", delimiter=",")
    frames = np.array([601, 701])
    found = HubDetector("facebook/detr-resnet-50", 576).detect(video, video.timeline.starts[frames - 1])
    for frame, boxes in zip(frames, found, strict=True):
        left, top, width, height = labels[labels[:, 0] == frame, 2:6].T
        truth = np.column_stack([left, top, left + width, top + height]) / [768, 576, 768, 576]
        assert (iou(truth[:, None], boxes[None, boxes[:, 4] > 0.8, : len(BOX)]).max(axis=1) > 0.5).mean() > 0.7
