"""A model with every kind of part, through `dvc repro` and out to another folder."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from released_files import Released
from tiny import own_backbone

from actorlab.data.sample import CLASSES

pytestmark = pytest.mark.slow

RULES = """rescore:
  places: [{action: stand, mask: data/external/left.png}, {action: jump, mask: data/external/left.png, strength: 30}]
  company: [{together: keep company, alone: stand}]"""
PREDICT = """
import sys, actorlab, pandas
boxes = pandas.read_parquet(sys.argv[1] + "/boxes.parquet").query("video == 'test-00'")
said = actorlab.load("models:/action@candidate").predict(sys.argv[1] + "/videos/test-00.mkv", boxes=boxes)
jumps = said[said.action == "jump"]
assert len(jumps) == len(boxes) and jumps.score[jumps.x2 < 0.5].min() > 0.999 > jumps.score[jumps.x1 > 0.5].max()
"""


@pytest.fixture(scope="module")
def shell(new_workspace):
    shell = new_workspace()
    (shell.root / "nets.py").write_text(own_backbone("maps.relu()"))
    (shell.root / "data/external").mkdir()
    Image.fromarray(np.array([[255, 0]], np.uint8)).save(shell.root / "data/external/left.png")
    old = "    name: test_resnet\n    pretrained: false\n    temporal_kernels: [3, 3, 3, 1, 1]\n"
    shell.edit("params.yaml", old, "    kind: custom\n    name: nets:Own\n  bank: {block: average, width: 16}\n")
    shell.edit("params.yaml", "rescore: {}", RULES)
    shell.repro()
    return shell


def test_one_repro_trains_both_stages_and_reports_each_rule(shell):
    (first,), (second,) = shell.runs("train-first-stage"), shell.runs("train-action")
    assert [run.data.params["action.scene"] for run in (first, second)] == ["none", "concat"]
    assert np.load(shell.root / "bank/features.npy").shape[1] == 8
    metrics = json.loads((shell.root / "reports/val/metrics.json").read_text())
    fitted, given, company = metrics["rescoring"]
    assert (fitted["after"] >= fitted["before"], given["strength"], company["after"]) == (True, 30, metrics["map"])
    assert "keep company to stand" in (shell.root / "reports/val/index.html").read_text()
    assert shell.repro() == []


def test_the_test_split_takes_the_strengths_that_validation_chose(shell):
    shell("rm", "-r", ".actorlab/chances")
    shell("actorlab", "evaluate", "split=test")
    val, test = (json.loads((shell.root / f"reports/{split}/metrics.json").read_text()) for split in ("val", "test"))
    assert [rule["strength"] for rule in val["rescoring"]] == [rule["strength"] for rule in test["rescoring"]]


def test_the_registered_model_carries_its_code_its_bank_and_its_rules(shell, shell_in, small_sample, tmp_path):
    shell_in(tmp_path, MLFLOW_TRACKING_URI=shell.mlflow.tracking_uri)(sys.executable, "-c", PREDICT, small_sample)


def test_a_final_training_from_the_registered_model(shell, tmp_path):
    shell = shell.copy(tmp_path)
    overrides = "action.start_from=models:/action@candidate", "action.bank={}", "train.final=true", "rescore={}"
    printed = shell("actorlab", "train-action", *overrides)
    assert "outputs. These parts of the checkpoint are not used: bank." in printed
    assert "no score on them" in shell("actorlab", "evaluate", *overrides)


def test_an_imported_checkpoint_is_evaluated_with_no_training(shell, tmp_path):
    """It knows a class that the dataset lacks, and its classes come in another order."""
    theirs, classes = Released("pytorchvideo"), ["dance", *reversed(CLASSES)]
    features = theirs.slowfast(torch.zeros(1, 64, 32, 32, 3)).mean((2, 3))
    theirs.linear("detection_head.proj", features, len(classes), as_conv=False)
    (tmp_path / "labels.txt").write_text("\n".join(classes))
    shell(
        "actorlab",
        "import-weights",
        theirs.save(tmp_path / "file"),
        "--labels",
        tmp_path / "labels.txt",
        "--out",
        "runs/imported",
    )
    overrides = "model=runs/imported", "action.bank={}", "rescore={}", "propose.every=6"
    page = shell("actorlab", "evaluate", *overrides).rpartition(": ")[2].strip()
    metrics = json.loads(Path(page).with_name("metrics.json").read_text())
    assert (metrics["keyframes"], 0 < metrics["map"] <= 1) == (2, True)
    assert {*metrics["per_class"], *metrics["without_truth"]} == set(CLASSES)
