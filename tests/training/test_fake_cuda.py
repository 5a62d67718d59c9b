"""Each network's forward pass and loss on fake CUDA tensors, which have a shape and a device but no values.

They need no GPU. They refuse tensors of mixed devices, and `.item()`; they cannot run a backward pass.
"""

from contextlib import contextmanager

import pytest
import torch
from tiny import action_task, detector_task, joined_backbone, save_random_detector, save_random_image_model
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from actorlab.models.action.feature_bank import FeatureBank, select_bank_boxes
from actorlab.models.action.heads import layers as dropout
from actorlab.models.action.heads import losses
from actorlab.models.action.heads.context import BankSettings
from actorlab.models.detection.detector import HubDetector
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.training.hardware import to_device

CUDA, aten, slow = torch.device("cuda:0"), torch.ops.aten, pytest.mark.slow
UNTRAINED = "action.backbone={{pretrained: false, {}}}".format


class FewSelected(TorchDispatchMode):
    """A detector's shapes follow its values. This gives each selection up to eight rows."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is aten.nonzero.default:
            return args[0].new_empty(min(8, args[0].numel()), args[0].ndim, dtype=torch.long)
        if operation is torch.ops.torchvision.nms.default:
            return (args[0][:, 0] + args[1]).long()[:8]  # the sum checks their devices
        if operation is aten.index.Tensor:
            masks = [one is not None and one.dtype == torch.bool for one in args[1]]
            args = args[0], [one.long()[:8] if is_mask else one for one, is_mask in zip(args[1], masks, strict=True)]
        return operation(*args, **(kwargs or {}))


@contextmanager
def on_fake_cuda(model):
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            yield model._apply(lambda tensor: torch.empty_like(tensor, device=CUDA))
    finally:
        losses._on_device.cache_clear()
        dropout._column_numbers.cache_clear()


def run_on_fake_cuda(task, model=None):
    model, batch = model or task.build_model(), task.largest_sample()
    with on_fake_cuda(model):
        loss = task.summed_loss(model.train(), to_device(batch, CUDA))
        assert (loss.device, loss.shape) == (CUDA, ())
        assert task.summed_loss(model.eval(), to_device(batch, CUDA)).device == CUDA


@pytest.mark.parametrize(
    "model",
    [
        ["action.dropout=0.5", "action.scene=transformer", "action.interaction={blocks: PMOP, reach: 1, width: 8}"],
        ["action.exclusive=[walk left, walk right]", "action.loss=focal", "action.actor=roi", "action.hidden=[8]"],
        [
            "action.backbone.frozen_stages=all",
            "action.temporal=motion",
            "action.centre=true",
            "action.standardise=true",
        ],
        pytest.param([UNTRAINED("kind: i3d, non_local: true")], marks=slow),
        pytest.param([UNTRAINED("kind: slowfast"), "action.actor=roi"], marks=slow),
        pytest.param([UNTRAINED("kind: frames, name: test_vit")], marks=slow),
    ],
)
def test_an_action_model(prepared, model):
    run_on_fake_cuda(action_task(prepared, *model)[0])


@slow
@pytest.mark.parametrize(("kind", "family"), [("frames", "dinov2"), ("videomae", "videomae"), ("vjepa2", "vjepa2")])
def test_an_action_model_on_a_hub_backbone(prepared, tmp_path, kind, family):
    save_random_image_model(tmp_path, family)
    run_on_fake_cuda(action_task(prepared, f"action.backbone={{kind: {kind}, name: {tmp_path}}}")[0])


@slow
@pytest.mark.parametrize("head", ["action.moments=true", "action.temporal=attention"])
def test_an_action_model_with_a_zero_shot_head_and_adapters(prepared, tmp_path, head):
    settings = joined_backbone(tmp_path), "action.backbone.lora_rank=2", "action.zero_shot=true", head
    run_on_fake_cuda(action_task(prepared, *settings)[0])


@pytest.mark.parametrize("block", ["average", "attention"])
def test_an_action_model_with_a_bank(prepared, block):
    settings = BankSettings(block=block, seconds=3)
    people = select_bank_boxes(ground_truth_boxes(prepared.dataset), settings)
    bank = FeatureBank(people, settings, torch.rand(len(people), 8).numpy())
    run_on_fake_cuda(action_task(prepared, f"action.bank={{block: {block}, seconds: 3}}", bank=bank)[0])


@pytest.mark.parametrize("network", ["stages=2", "crowddet_geometry=true"])
def test_a_detector(prepared, network):
    task, _ = detector_task(prepared, f"detector.network.{network}")
    model, batch = task.build_model(), task.largest_sample()
    batch = batch._replace(truths=[truth._replace(seed=None) for truth in batch.truths])  # a generator needs a driver
    with on_fake_cuda(model), FewSelected():
        assert task.summed_loss(model, to_device(batch, CUDA)).device == CUDA
        # Suppression repeats until it has settled, which is the first value that detection reads.
        with pytest.raises(DataDependentOutputException) as stopped:
            model.eval().detect(to_device(batch.pictures, CUDA), 0.01)
    assert [entry.name for entry in stopped.traceback if "actorlab" in str(entry.path)][-1] == "set_nms"


@slow
def test_a_hub_detector(tmp_path):
    detector = HubDetector(str(save_random_detector(tmp_path)))
    with on_fake_cuda(detector.model), FewSelected():
        outputs = detector.model(torch.empty(2, 3, 64, 64, device=CUDA))
        assert [rows.device for rows in detector.postprocess(outputs, 0.01)] == [CUDA] * 2


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda logits: logits + torch.ones(7), "two devices"),
        (lambda logits: logits.max().item(), "_local_scalar"),
    ],
)
def test_a_mistake_is_caught(prepared, mistake, error):
    task, _ = action_task(prepared)
    model = task.build_model()
    model.classifier.register_forward_hook(lambda layer, inputs, logits: mistake(logits))
    with pytest.raises(RuntimeError, match=error):
        run_on_fake_cuda(task, model)
