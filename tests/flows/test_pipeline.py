"""What `dvc repro` reruns, and where results go without it."""

import json
import shutil
import sys

import pytest
from tiny import save_random_detector

from actorlab.components.data.dataset import Dataset

pytestmark = pytest.mark.slow

LOAD_ELSEWHERE = """
import sys, mlflow, pandas, actorlab
video = sys.argv[1]
direct = actorlab.load("models:/action@candidate").predict(video)
served = mlflow.pyfunc.load_model("models:/action@candidate").predict(
    pandas.DataFrame({"video": [open(video, "rb").read()]})
)
assert len(direct) == 6 * 3 * 7 and direct.score.equals(served.score)
"""


@pytest.fixture(scope="module")
def shell(new_workspace):
    shell = new_workspace()
    assert shell.repro() == ["prepare", "propose", "train-action", "evaluate", "register"]
    shell.first = results(shell)
    return shell


def results(shell):
    return [
        (shell.root / name).read_bytes() for name in ("reports/val/metrics.json", "models/action/model.safetensors")
    ]


def test_the_same_seed_gives_the_same_results_in_another_workspace(shell, new_workspace):
    other = new_workspace()
    other.repro()
    assert results(other) == shell.first


def test_a_flow_outside_dvc_keeps_to_runs_and_rebuilds_the_store(shell):
    before = results(shell)
    shutil.rmtree(shell.root / ".actorlab")
    assert "No model has been trained" in shell("actorlab", "evaluate", "seed=1", code=2)
    shell("actorlab", "train-action", "seed=1")
    shell("actorlab", "evaluate", "seed=1")
    (model,) = shell.root.glob("runs/train-action-*/model.safetensors")
    (report,) = shell.root.glob("runs/evaluate-*/metrics.json")
    assert before[0] != report.read_bytes()
    assert before[1] != model.read_bytes()
    assert (results(shell), shell.repro()) == (before, [])


def test_a_training_setting_reruns_training_and_what_follows(shell):
    shell.edit("params.yaml", "lr: 0.003", "lr: 0.002")
    versions = len(shell.mlflow.search_model_versions())
    assert shell.repro() == ["train-action", "evaluate", "register"]
    assert len(shell.mlflow.search_model_versions()) == versions + 1


def test_a_detector_reruns_no_training_and_travels_with_the_model(shell, shell_in, small_sample, tmp_path):
    detector = save_random_detector(tmp_path / "detector")
    shell.edit("params.yaml", "boxes: truth", f"boxes: detector\n  detector: {{model: {detector}, threshold: 0.5}}")
    assert shell.repro() == ["propose", "evaluate", "register"]
    assert json.loads((shell.root / "reports/val/metrics.json").read_text())["boxes"] == str(detector)

    hidden = detector.rename(tmp_path / "hidden")
    elsewhere = shell_in(tmp_path, MLFLOW_TRACKING_URI=shell.mlflow.tracking_uri)
    elsewhere(sys.executable, "-c", LOAD_ELSEWHERE, small_sample / "videos/test-00.mkv")
    hidden.rename(detector)


def test_prepare_stops_the_pipeline_and_lists_everything(new_workspace):
    shell = new_workspace()
    dataset = Dataset.load(shell.root / "data")
    dataset.boxes.loc[5, "x2"] = 640
    dataset.keyframes.loc[len(dataset.keyframes)] = "train-00", 60.0
    dataset.save(shell.root / "data")
    (shell.root / "data/videos/train-01.mkv").write_text("not a video")
    (shell.root / "data/videos/test-01.mkv").unlink()
    output = shell("dvc", "repro", code=255)
    for expected in ("boxes.parquet, row 5", "keyframes.parquet, row 48", "train-01.mkv", "test-01.mkv"):
        assert expected in output
    assert "Traceback" not in output
    assert not (shell.root / "prepared").exists()
