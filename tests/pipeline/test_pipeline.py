"""What `dvc repro` reruns, and where results go without it."""

import json
import shutil
import sys

import pytest
from painted import write_video
from tiny import save_random_detector

from actorlab.data.dataset import Dataset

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
def reproduced(new_workspace):
    shell = new_workspace(prepared=False)
    assert shell.repro() == ["prepare", "train-detector", "propose", "bank", "train-action", "evaluate", "register"]
    return shell


@pytest.fixture
def shell(reproduced, tmp_path_factory):
    return reproduced.copy(tmp_path_factory.mktemp("a copy"))


def results(shell):
    return [
        (shell.root / name).read_bytes() for name in ("reports/val/metrics.json", "models/action/model.safetensors")
    ]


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
    shell.edit("params.yaml", "lr: 0.003\n  max_grad_norm", "lr: 0.002\n  max_grad_norm")
    versions = len(shell.mlflow.search_model_versions())
    assert shell.repro() == ["bank", "train-action", "evaluate", "register"]
    assert len(shell.mlflow.search_model_versions()) == versions + 1


def test_a_detector_reruns_no_training_and_travels_with_the_model(shell, shell_in, small_sample, tmp_path):
    detector = save_random_detector(tmp_path / "detector")
    shell.edit(
        "params.yaml", "boxes: truth", f"boxes: detector\n  members: {{detr: {{model: {detector}}}}}\n  threshold: 0.5"
    )
    assert shell.repro() == ["propose", "bank", "evaluate", "register"]
    assert json.loads((shell.root / "reports/val/metrics.json").read_text())["boxes"] == "detr"

    hidden = detector.rename(tmp_path / "hidden")
    elsewhere = shell_in(tmp_path, MLFLOW_TRACKING_URI=shell.mlflow.tracking_uri)
    elsewhere(sys.executable, "-c", LOAD_ELSEWHERE, small_sample / "videos/test-00.mkv")
    hidden.rename(detector)


def test_prepare_stops_the_pipeline_and_lists_everything(new_workspace):
    shell = new_workspace(prepared=False)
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


def test_a_growing_dataset_stores_only_its_new_videos_and_reports_name_those_left_out(new_workspace, tmp_path):
    shell = new_workspace()
    stored = {path: path.stat().st_mtime_ns for path in (shell.root / ".actorlab/store").iterdir()}
    splits = Dataset.load(shell.root / "prepared").videos.set_index("video").split

    write_video(tmp_path / "yard.mp4")
    (tmp_path / "labels.csv").write_text("yard,1,0.1,0.1,0.5,0.9,jump\nyard,2,0.1,0.1,0.5,0.9,dance\n")
    options = ["--videos", tmp_path, "--out", "data", "--split", "train", "--start", 0.5, "--end", 2.5]
    shell("actorlab", "import", "ava", tmp_path / "labels.csv", *options)
    (shell.root / "data/videos/test-01.mkv").write_text("not a video")
    shell.edit("params.yaml", "validation: 0.25", "validation: 0.25\n  skip_bad_videos: true")
    shell("dvc", "repro", "evaluate")

    now = {path: path.stat().st_mtime_ns for path in (shell.root / ".actorlab/store").iterdir()}
    assert (stored.items() < now.items(), len(now) - len(stored)) == (True, 2)
    after = Dataset.load(shell.root / "prepared").videos.set_index("video").split
    assert after.to_dict() == splits.drop("test-01").to_dict() | {"yard": "train"}
    assert list(json.loads((shell.root / "reports/val/metrics.json").read_text())["left_out"]) == ["test-01"]
    for page in ("data", "val"):
        assert "Left out test-01" in (shell.root / f"reports/{page}/index.html").read_text()
    logged = shell.mlflow.list_artifacts(shell.runs("prepare")[0].info.run_id, "report")
    assert [file.path for file in logged] == ["report/index.html"]
    leaky = "model=models/action", "data.validation=0.4"
    assert "The model was trained on" in shell("actorlab", "evaluate", *leaky, code=2)
