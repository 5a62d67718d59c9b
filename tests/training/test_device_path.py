"""What the loop does for a GPU's sake, run on the CPU."""

import pytest
import torch
from safetensors.torch import load_file
from tiny import Recorder, action_task, distance
from torch.utils._python_dispatch import TorchDispatchMode

from actorlab.models.action.batches import CropInputs
from actorlab.training.hardware import Hardware
from actorlab.training.loop import train

pytestmark = pytest.mark.usefixtures("process_group")

BRIEFLY = ("train.steps=3", "train.warmup_steps=0", "train.optimizer=sgd", "train.validation_keyframes=1")
# On a GPU, each of these makes the host wait: they read a tensor's values, or copy a list there.
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "repeat_interleave", "equal", "lift_fresh"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "model",
    [
        ["action.exclusive=[walk left, walk right]", "action.scene=transformer", "action.interaction={blocks: P}"],
        ["action.backbone={kind: i3d, non_local: true, pretrained: false}", "train.batch=1"],
        ["action.backbone={kind: slowfast, pretrained: false}", "action.actor=roi", "train.batch=1"],
    ],
)
@pytest.mark.slow
def test_a_step_never_waits_for_the_device(prepared, tmp_path, model):
    task, settings = action_task(prepared, *BRIEFLY, *model)
    operations, summed_loss, steps = Operations(), task.summed_loss, []

    def watched_loss(*arguments):
        operations.names = []
        return summed_loss(*arguments)

    task.summed_loss, task.end_step = watched_loss, lambda loss: steps.append(set(operations.names))
    with operations:
        train(task, settings, 0, tmp_path, Recorder())
    assert {"convolution_backward", "_fused_sgd_"} <= steps[-1]
    assert not steps[-1] & WAITS


def test_batches_are_copied_one_ahead_and_in_order():
    numbers = iter(range(4))
    batches = Hardware.detect().prefetch_to_device(CropInputs(torch.tensor(number)) for number in numbers)
    assert (next(batches).clips, next(numbers)) == (0, 2)
    assert [batch.clips for batch in batches] == [1, 3]


def test_any_number_of_crops_is_compiled_as_five_shapes(prepared, monkeypatch):
    encoder, counts = action_task(prepared)[0].build_model().encoder, set()
    monkeypatch.setattr(torch, "compile", lambda run, dynamic: lambda clips: counts.add(len(clips)) or run(clips))
    crops = torch.randint(256, (37, 4, 16, 16, 3), dtype=torch.uint8)
    expected = encoder(CropInputs(crops), 30)
    encoder.compile_for_training()
    for count in (31, 37):
        found = encoder(CropInputs(crops[:count]), 30)
    assert counts == {1, 2, 4, 8, 16}
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_a_compiled_backbone_learns_the_same_weights(prepared, tmp_path):
    def weights(compiled):
        shape = "train.batch_of=boxes", "train.batch=2", "action.scene=none", "action.backbone.frozen_stages=3"
        task, settings = action_task(prepared, *BRIEFLY, *shape, "train.lr=0.2", f"train.compile={compiled}")
        best = train(task, settings, 0, tmp_path / str(compiled), Recorder())
        return load_file(best / "model.safetensors"), task.build_model().state_dict()

    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    (compiled, start), (eager, _) = weights(True), weights(False)
    assert graphs["unique_graphs"] == before + 1
    assert distance(compiled, eager) < 1e-5 < 1e-3 < distance(compiled, start)
