"""A workspace that release 0.1.0 made opens whole. make_version1_workspace.py says what is in it."""

import base64
import json
import sys
import tarfile
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import requests
from make_version1_workspace import ARCHIVE, KILLED, OWN_STAGE, SWEEP
from safetensors.torch import load_file
from servers import free_port, stop, wait_for
from tiny import ROOT, distance

import actorlab
from actorlab.data.dataset import Dataset
from actorlab.data.tables import BOX
from actorlab.pipeline.version1 import CODE_VERSION

pytestmark = pytest.mark.slow

VIDEO = "data/videos/test-00.mkv"
# The version carries the code of 0.1.0, which MLflow must find although another actorlab is imported already.
PYFUNC = f"""
import actorlab, mlflow, pandas
request = pandas.DataFrame({{"video": [open("{VIDEO}", "rb").read()]}})
mlflow.pyfunc.load_model("models:/action@champion").predict(request).to_csv("pyfunc.csv")
"""


@pytest.fixture(scope="module")
def upgraded(shell_in, forking, tmp_path_factory):
    shell = shell_in(tmp_path_factory.mktemp("version 1"), **forking)
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(shell.root)
    assert (shell.root / "actorlab.version").read_text().strip() == CODE_VERSION
    shell("actorlab", "predict", "models:/action@champion", VIDEO, "--out", "runs/predicted")
    return shell


@pytest.fixture
def shell(upgraded, tmp_path_factory):
    return upgraded.copy(tmp_path_factory.mktemp("a copy"))


def assert_as_released(predictions, root):
    expected, columns = pd.read_csv(root / "expected/predictions.csv"), ["seconds", *BOX, "action", "score"]
    assert len(expected) > 50
    pd.testing.assert_frame_equal(predictions[columns], expected[columns], check_dtype=False, atol=1e-3)


def test_the_first_command_rewrites_the_generated_files_and_keeps_the_users_stage(upgraded):
    for launcher in (ROOT / "flows").glob("*.py"):
        assert (upgraded.root / "flows" / launcher.name).read_text() == launcher.read_text()
    pipeline = (upgraded.root / "dvc.yaml").read_text()
    assert (OWN_STAGE in pipeline, "nets.py" in pipeline, "actorlab.version" in pipeline) == (True, True, False)


def test_its_data_runs_and_versions_are_all_there(upgraded):
    assert len(Dataset.load(upgraded.root / "data").videos) == 7
    assert {version.name for version in upgraded.mlflow.search_model_versions()} == {"action", "action-detector-near"}
    for kind, artefact in {"prepare": "report", "train-action": "model", "evaluate": "report"}.items():
        assert upgraded.mlflow.list_artifacts(upgraded.runs(kind)[-1].info.run_id, artefact)
    with chdir(upgraded.root):
        assert set(actorlab.load("models:/action-detector-near@candidate").predict(VIDEO).action) == {"person"}


def test_its_champion_predicts_and_serves_the_same_scores(upgraded):
    assert_as_released(pd.read_csv(upgraded.root / "runs/predicted/predictions.csv"), upgraded.root)
    upgraded(sys.executable, "-c", PYFUNC)
    assert_as_released(pd.read_csv(upgraded.root / "pyfunc.csv"), upgraded.root)

    port, video = free_port(), base64.b64encode((upgraded.root / VIDEO).read_bytes()).decode()
    server = upgraded.start("mlflow", "models", "serve", "-m", "models:/action/1", "--env-manager", "local", "-p", port)
    try:
        wait_for(f"http://127.0.0.1:{port}/ping", server)
        body = {"dataframe_records": [{"video": video}]}
        served = requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=300).json()
    finally:
        stop(server)
    assert_as_released(pd.DataFrame(served["predictions"]), upgraded.root)


def test_its_model_is_scored_until_its_backbone_is_edited(shell):
    page = Path(shell("actorlab", "evaluate").rpartition(": ")[2].splitlines()[0])
    now, before = (json.loads((one / "metrics.json").read_text()) for one in (page.parent, shell.root / "reports/val"))
    assert (now["model"], now["map"]) == (before["model"], pytest.approx(before["map"], abs=1e-4))
    shell.edit("nets.py", "/ 255", "/ 128")
    assert "No model has been trained" in shell("actorlab", "evaluate", code=2)


def test_its_sweep_is_applied_without_running_a_trial(shell):
    printed = shell("actorlab", "sweep", *SWEEP, "--apply")
    assert ("trials at a time" in printed, "It is now in params.yaml" in printed) == (False, True)


def test_its_killed_training_resumes_to_the_same_weights(shell):
    assert "Resuming from the checkpoint" in shell(sys.executable, "flows/train_action.py", *KILLED)
    (resumed,) = map(load_file, shell.root.glob("runs/train-action-*/model.safetensors"))
    expected, shorter = (load_file(shell.root / name / "model.safetensors") for name in ("expected", "models/action"))
    assert distance(resumed, expected) < 1e-4 < 1e-2 < distance(shorter, expected)
    assert len(shell.runs("train-action")) == 2


def test_its_pipeline_runs_again_with_the_users_stage(shell):
    shell.edit("params.yaml", "steps: 100", "steps: 2")
    assert "count" in shell("actorlab", "run").splitlines()[-1]
    assert "up to date" in shell("dvc", "status")
