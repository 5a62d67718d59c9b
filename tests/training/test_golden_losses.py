"""The losses of the first steps, from fixed seeds. They change only if what is learnt changes.

They cover the sampling, the crops, the first weights, the loss and the optimiser. After a deliberate change, take
the new values from the failure's message, and say why in the commit.
"""

import pytest
from tiny import Recorder, action_task, detector_task

from actorlab.training.loop import train

pytestmark = pytest.mark.usefixtures("process_group")

STEPS = "steps=6", "warmup_steps=2", "log_every=1", "validation_keyframes=1"
ACTION_MODELS = {
    "crops": (),
    "context": (
        "action.dropout=0.3",
        "action.scene=transformer",
        "action.interaction={blocks: PM, reach: 1, width: 16}",
    ),
    "roi": ("action.actor=roi", "action.loss=focal", "train.optimizer=sgd", "train.lr=0.05"),
}
# Kernels for SSE4.1, AVX2 and AVX-512, on one thread and on two, give these to within 1e-6.
GOLDEN = {
    "crops": [0.694042, 0.688732, 0.673653, 0.637243, 0.595137, 0.542017],
    "context": [0.705877, 0.621581, 0.583544, 0.543932, 0.557983, 0.503921],
    "roi": [1.215206, 1.199683, 1.166353, 1.122944, 1.091147, 1.041247],
    "detector": [4.619881, 4.521368, 4.343083, 4.243824, 4.137141, 4.106544],
}


def losses(task, settings, folder):
    reports = Recorder()
    train(task, settings, 0, folder, reports)
    return [round(metrics["train/loss"], 6) for metrics in reports.values()]


@pytest.mark.parametrize("name", ACTION_MODELS)
def test_the_action_model(prepared, tmp_path, name):
    found = losses(*action_task(prepared, *(f"train.{one}" for one in STEPS), *ACTION_MODELS[name]), tmp_path)
    assert found == pytest.approx(GOLDEN[name], rel=1e-4), found


def test_the_detector(prepared, tmp_path):
    own = *STEPS, "optimizer=sgd", "lr=0.01"
    found = losses(*detector_task(prepared, *(f"detector.train.{one}" for one in own)), tmp_path)
    assert found == pytest.approx(GOLDEN["detector"], rel=1e-4), found
