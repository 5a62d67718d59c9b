"""`train-detector` and `propose`, as a user runs them."""

import json
import shutil
import signal

import pandas as pd
import psutil
import pytest
from PIL import Image

from actorlab.pipeline.session import Session
from actorlab.runtime.ray.resources import Resources, allocate_trainings
from actorlab.training.settings import TrainSettings


@pytest.mark.parametrize(
    ("nodes", "workers", "expected"),
    [
        ([{"CPU": 64, "GPU": 8}], [None, None], (2, [Resources(4, True, 8)] * 2)),
        ([{"CPU": 16, "GPU": 1}], [None, None], (1, [Resources(1, True, 16)] * 2)),
        ([{"CPU": 8, "GPU": 2}] * 2, [3, None], (1, [Resources(3, True, 4), Resources(2, True, 4)])),
        ([{"CPU": 2}], [None] * 3, (2, [Resources(1, False, 1)] * 3)),
        ([{"CPU": 8}], [None], (1, [Resources(1, False, 8)])),
    ],
)
def test_members_share_the_cluster(nodes, workers, expected):
    assert allocate_trainings(nodes, [TrainSettings(workers=count) for count in workers]) == expected


@pytest.fixture(scope="module")
def trained(new_workspace, tmp_path_factory):
    """Three members, of which one also trains on COCO stills and one diverges."""
    shell, stills = new_workspace(members=True), tmp_path_factory.mktemp("stills")
    Image.new("RGB", (60, 90), "grey").save(stills / "one.jpg")
    labels = {
        "images": [{"id": 1, "file_name": "one.jpg", "width": 60, "height": 90}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [5, 5, 12, 24], "iscrowd": 0}],
        "categories": [{"id": 1, "name": "person"}],
    }
    (stills / "coco.json").write_text(json.dumps(labels))
    shell("actorlab", "import", "coco", stills / "coco.json", "--videos", stills, "--out", "data/coco")
    shell.edit("params.yaml", "near: {}", "near: {extra_data: {coco: 0.2}}")
    shell.edit("params.yaml", "steps: 600", "steps: 100")
    shell.failure = shell("actorlab", "train-detector", "detector.members.far.train.lr=1e30", code=2)
    shell.printed = shell("dvc", "repro", "propose")
    return shell


@pytest.fixture
def shell(trained, tmp_path_factory):
    return trained.copy(tmp_path_factory.mktemp("a copy"))


@pytest.mark.slow
def test_a_member_that_fails_costs_only_itself(trained):
    assert "Error: far: The loss stopped being finite" in trained.failure
    assert "Training near on 1 x" in trained.failure
    assert ("Reused near" in trained.printed, "Trained far" in trained.printed) == (True, True)
    members = [run for run in trained.runs("train-detector") if "actorlab.member" in run.data.tags]
    outcomes = sorted((run.data.tags["actorlab.member"], run.info.status) for run in members)
    assert outcomes == [("far", "FAILED"), ("far", "FINISHED"), ("near", "FINISHED")]


@pytest.mark.slow
def test_each_member_is_a_run_and_a_model_that_predicts(shell):
    version = shell.mlflow.get_model_version_by_alias("action-detector-near", "candidate")
    run = shell.mlflow.get_run(version.tags["actorlab.training_run"])
    assert (run.data.params["detector.extra_data.coco"], run.data.metrics["train/val_ap"] > 0.5) == ("0.2", True)
    report = json.loads((shell.root / "reports/detector/metrics.json").read_text())
    assert report["members"]["near"]["ap"] == pytest.approx(run.data.metrics["train/val_ap"], abs=1e-6)
    assert shell.runs("propose")[0].data.metrics["val/detector/ap"] == report["ap"]

    shell("actorlab", "predict", "models:/action-detector-near@candidate", "data/videos/test-00.mkv", "--out", "runs/p")
    people = pd.read_csv(shell.root / "runs/p/predictions.csv")
    assert (set(people.action), people.seconds.nunique()) == ({"person"}, 6)


@pytest.mark.slow
def test_a_clone_without_the_cache_retrains_nothing_to_drop_a_member(shell):
    shutil.rmtree(shell.root / ".actorlab/detectors")
    shell.edit("params.yaml", "    far: {", "    # far: {")
    printed = shell("dvc", "repro", "train-detector")
    assert ("Reused near, which is models:/action-detector-near/1" in printed, "Training" in printed) == (True, False)
    assert not (shell.root / "models/detector/far").exists()


@pytest.mark.slow
def test_other_datasets_and_external_files_retrain_nothing(shell, monkeypatch):
    monkeypatch.chdir(shell.root)
    before = Session().key("train-action")
    shell("cp", "-r", "data/coco", "data/more")
    shell("install", "-D", "params.yaml", "data/external/boxes.csv")
    assert Session().key("train-action") == before


@pytest.mark.slow
def test_ctrl_c_is_no_success(shell):
    endless = "detector.train.steps=100000", "detector.train.max_cpu_hours=null"
    with shell.cold.start("actorlab", "train-detector", *endless) as process:
        next(line for line in process.stdout if "loss=" in line)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=120)
    assert process.returncode != 0
    assert psutil.wait_procs(family, timeout=30)[1] == []
