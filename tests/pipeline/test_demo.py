"""The main job, run once as a user runs it, and everything that it leaves behind."""

import json

import numpy as np
import pandas as pd
import pytest

from actorlab.data.dataset import PreparedDataset
from actorlab.data.geometry import iou
from actorlab.data.sample import MOTION_CLASSES
from actorlab.data.tables import BOX
from actorlab.evaluation.predictions import frame_map
from actorlab.models.action.model import ActionModel
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.runtime.dvc.data import tracked_hash

pytestmark = pytest.mark.slow


def test_it_learns_and_says_where_things_are(demo):
    assert demo.metrics["map"] >= 0.8
    assert min(demo.metrics["per_class"].values()) >= 0.7
    assert demo.metrics["boxes"] == "far + near"
    people = json.loads((demo.root / "reports/detector/metrics.json").read_text())
    assert min(one["ap"] for one in (people, *people["members"].values())) > 0.95
    for place in ("models/action", "reports/val/index.html", "runs/predicted/rendered/test-00.mp4"):
        assert str(demo.root / place) in demo.printed
    assert "actorlab ui" in demo.printed


def test_nothing_calls_home(demo):
    assert demo.calls_home == []


def test_a_second_repro_runs_nothing(demo):
    assert demo.repro() == []


def test_motion_classes_collapse_on_one_repeated_frame(demo):
    prepared = PreparedDataset.load(demo.root / "prepared", demo.root / ".actorlab/store")
    truth, model = prepared.dataset.of_split("val"), ActionModel.load(demo.root / "models/action")
    frozen = model.card.model_copy(update={"clip": model.card.clip.model_copy(update={"stride": 0})})
    scores = ActionModel(frozen, model.network, model.hardware).probabilities(
        ground_truth_boxes(truth), prepared.entries
    )
    still = frame_map(truth, truth.boxes, scores, "ava-uncapped").per_class
    for name in MOTION_CLASSES:  # a quarter of the people do each, so guessing scores about 0.25
        assert still[name] < 0.5 < 0.9 < demo.metrics["per_class"][name]
    assert np.mean([still["wave"], still["keep company"]]) > 0.7


def test_the_run_is_in_mlflow(demo):
    (run,) = demo.runs("train-action")
    assert run.info.status == "FINISHED"
    assert (run.data.params["clip.expand"], run.data.params["seed"]) == ("1.5", "0")
    assert run.data.tags["mlflow.source.git.commit"] == demo("git", "rev-parse", "HEAD").strip()
    assert run.data.tags["dvc.data_hash"] == tracked_hash(demo.root)
    assert run.data.metrics["val/map"] == demo.metrics["map"]
    for curve in ("train/loss", "train/lr", "speed/boxes_per_second", "speed/data_wait_seconds"):
        assert len(demo.mlflow.get_metric_history(run.info.run_id, curve)) == 100


def test_the_test_split_is_a_separate_call(demo):
    assert not (demo.root / "reports/test").exists()
    demo("actorlab", "evaluate", "split=test")
    metrics = json.loads((demo.root / "reports/test/metrics.json").read_text())
    assert (metrics["videos"], metrics["split"], metrics["map"] >= 0.8) == (24, "test", True)
    assert demo.repro() == []


def test_registering_again_adds_nothing(demo):
    assert "Version 1 " in demo("actorlab", "register")
    versions = sorted(version.name for version in demo.mlflow.search_model_versions())
    assert versions == ["action", "action-detector-far", "action-detector-near"]


def test_the_registered_model_finds_the_people_by_itself(demo):
    hidden = (demo.root / "models").rename(demo.root / "hidden")
    (demo.root / "runs/predicted/rendered/test-00.mp4").unlink()
    demo(*demo.printed.split("Predict:")[1].split())
    hidden.rename(demo.root / "models")
    said = pd.read_csv(demo.root / "runs/predicted/predictions.csv").query("score > 0.5")
    people = pd.read_parquet(demo.root / "data/boxes.parquet").query("video == 'test-00'")
    right = [
        set(said.action[(said.seconds == person.seconds) & (iou(said[BOX].to_numpy(), box) > 0.6)])
        == set(person.actions)
        for person, box in zip(people.itertuples(), people[BOX].to_numpy(), strict=True)
    ]
    assert np.mean(right) > 0.75


def test_it_never_replaces_other_data(small_sample, shell_in, tmp_path):
    shell = shell_in(tmp_path)
    shell("actorlab", "init", ".")
    shell("cp", "-r", small_sample, "data")
    shell.edit("data/dataset.json", '"sample"', '"tubes"')
    shell("dvc", "add", "data")
    before = tracked_hash(tmp_path)
    assert "data of its own" in shell("actorlab", "demo", ".", code=2)
    shell("rm", "-r", "data")
    assert "data of its own" in shell("actorlab", "demo", ".", code=2)
    assert (tracked_hash(tmp_path), (tmp_path / "data").exists()) == (before, False)
