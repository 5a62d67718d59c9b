"""The commands, as a user runs them on a machine with a GPU."""

import json
import os
import subprocess
from types import SimpleNamespace

import pandas as pd
import pytest
from mlflow import MlflowClient
from tiny import hungry_backbone

from actorlab.tuning.trial_store import TrialStore


def actorlab(folder, *arguments, **environment):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
    done = subprocess.run(["actorlab", *arguments], cwd=folder, env=os.environ | environment, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    root = tmp_path_factory.mktemp("demo")
    return SimpleNamespace(root=root, printed=actorlab(root, "demo", "."))


def test_the_demo_learns(demo):
    assert "x GPU" in demo.printed and "Traceback" not in demo.printed
    assert json.loads((demo.root / "reports/val/metrics.json").read_text())["map"] >= 0.8


def test_prediction_agrees_with_the_cpus(demo):
    video, options = "data/videos/test-00.mkv", ("--interval", "0.5", "--out", "runs/on-cpu")
    actorlab(demo.root, "predict", "models:/action@champion", video, *options, CUDA_VISIBLE_DEVICES="")
    on_gpu, on_cpu = (pd.read_csv(demo.root / f"runs/{name}/predictions.csv") for name in ("predicted", "on-cpu"))
    assert len(on_cpu) > 100
    pd.testing.assert_frame_equal(on_gpu, on_cpu, rtol=0, atol=1e-3)


def test_a_sweep_of_two_trials_that_run_out_of_memory(demo):
    (demo.root / "nets.py").write_text(hungry_backbone(most_clips=20))
    settings = "action.backbone={kind: custom, name: 'nets:Own'}", "train.steps=12", "train.warmup_steps=0"
    space = "sweep={space: {clip.size: [16, 32]}, first_look: 1}"
    assert "2 finished" in actorlab(demo.root, "sweep", *settings, "train.micro_batch=6", space)
    latest = max(demo.root.glob("runs/sweep-*"), key=os.path.getmtime)
    assert [trial.latest.step for trial in TrialStore(latest).trials.values()] == [12, 12]
    client = MlflowClient(f"sqlite:///{demo.root}/mlflow.db")
    experiment = client.get_experiment_by_name("actorlab").experiment_id
    assert len(client.search_runs([experiment], "metrics.`train/restarts` > 0")) == 2


def test_init_and_doctor_see_the_gpu(demo, tmp_path):
    assert "has a GPU" in actorlab(tmp_path, "init", ".")
    assert "All is ready" in actorlab(demo.root, "doctor")


def test_a_model_is_exported(demo):
    actorlab(demo.root, "export", "models/action", "--out", "runs/onnx")
    assert (demo.root / "runs/onnx/action.onnx").exists()
