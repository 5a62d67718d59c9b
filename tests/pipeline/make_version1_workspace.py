"""Makes version1-workspace.tar.xz with the code of release 0.1.0. Run it from the checkout, which needs that commit.

The workspace has a dataset, a detector, a champion with a custom backbone, a finished sweep, and the checkpoint of a
training that was killed. `expected/` holds what that release predicted, and the weights that it went on to train.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

RELEASE = "f76ffcb"
ARCHIVE = Path(__file__).with_name("version1-workspace.tar.xz")
SWEEP = "train.steps=8", "sweep={space: {clip.size: [16, 32]}}"
KILLED = "train.steps=200", "train.checkpoint_every=20"
PARAMS = """\
seed: 0
name: action
data: {validation: 0.25}
store: {quantizer: 2}
detector:
  members: {near: {}}
  backbone_lr: 1
  network: {backbone: test_resnet, pretrained: false, strides: [4], channels: 16, anchor_sizes: [17],
    anchor_ratios: [2], proposals: 30, sampled_proposals: 32, pool_size: 3, hidden: 32, stages: 1}
  pictures: {short_sides: [120], test_short_side: 120}
  train: {steps: 100, batch: 2, lr: 0.003, warmup_steps: 10, precision: fp32, loaders: 0}
propose: {boxes: detector, threshold: 0.05, max_people: 3}
clip: {frames: 2, stride: 1, fps: 10, size: 32, flip: false}
action:
  backbone: {kind: custom, name: "nets:Patches"}
  dropout: 0
train: {steps: 20, batch: 2, micro_batch: 2, optimizer: sgd, lr: 0.01, warmup_steps: 1, precision: fp32, loaders: 0}
rescore: {}
evaluate: {}
"""
BACKBONE = """\
from torch import nn

from actorlab.backbone import Backbone


class Patches(Backbone):
    def __init__(self, frames, pretrained):
        super().__init__()
        self.conv = nn.Conv3d(3, 8, (1, 8, 8), stride=(1, 8, 8))
        self.width, self.stride, self.stages = 8, 8, [self.conv]

    def forward(self, clips):
        return self.conv(clips.permute(0, 4, 1, 2, 3) / 255).permute(0, 2, 3, 4, 1)
"""
OWN_STAGE = """\
  count:  # a user's own stage
    cmd: wc -c < models/action/model.safetensors > size.txt
    deps: [models/action]
    outs: [size.txt]
"""
SAMPLE = "import pathlib; from actorlab.components.data.sample import *; generate_sample(pathlib.Path('data'), 6, 1)"
COMMAND = f"#!{sys.executable}\nfrom actorlab.flows.cli import main\nif __name__ == '__main__':\n    main()\n"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        code, root = Path(scratch, "code"), Path(scratch, "workspace")
        subprocess.run(f"mkdir {code} {root} && git archive {RELEASE} | tar -x -C {code}", shell=True, check=True)
        (code / "bin").mkdir()
        (code / "bin/actorlab").write_text(COMMAND)
        (code / "bin/actorlab").chmod(0o755)
        os.environ.update(
            PYTHONPATH=str(code), PATH=f"{code / 'bin'}:{os.environ['PATH']}", USER="user", LOGNAME="user"
        )
        os.chdir(root)
        run("actorlab", "init", ".", "--recipe", "sample")
        run(sys.executable, "-c", SAMPLE)
        Path("params.yaml").write_text(PARAMS)
        Path("nets.py").write_text(BACKBONE)
        Path("dvc.yaml").write_text(Path("dvc.yaml").read_text() + OWN_STAGE)
        run("dvc", "add", "data")
        run("dvc", "repro")
        run("actorlab", "promote", "--force")
        run("actorlab", "sweep", *SWEEP)
        run("actorlab", "predict", "models:/action@champion", "data/videos/test-00.mkv", "--out", "expected")
        kill_after_a_checkpoint("actorlab", "train-action", *KILLED)

        stored = shutil.copytree(root, Path(scratch, "stored"), ignore=shutil.ignore_patterns("hooks", "tmp"))
        run("actorlab", "train-action", *KILLED)
        shutil.copy(*root.glob("runs/train-action-*/model.safetensors"), stored / "expected")
        run("tar", "-c", "--use-compress-program=xz -9", "--numeric-owner", "-f", ARCHIVE, "-C", stored, ".")


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def kill_after_a_checkpoint(*command):
    process = psutil.Popen(command)
    while not (latest := list(Path().glob(".actorlab/checkpoints/*/latest.json"))):
        assert process.poll() is None, "the training ended before it was killed"
        time.sleep(0.01)
    for one in (*process.children(recursive=True), process):
        one.kill()
    assert json.loads(latest[0].read_text())["step"] < 200


if __name__ == "__main__":
    main()
