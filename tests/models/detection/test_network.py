import math

import pytest
import torch
from tiny import sample_settings

from actorlab.core.errors import UserError
from actorlab.models.detection.rcnn.network import CascadeRCNN
from actorlab.models.detection.rcnn.targets import PictureLabels

PYRAMID = {"strides": (4, 8, 16, 32), "anchor_sizes": (16, 32, 64, 128, 256)}


def tiny_network(**changes):
    torch.manual_seed(0)
    shape = sample_settings().detector.network
    return CascadeRCNN(type(shape)(**dict(shape) | changes), download=False)


def scene(people, ignored=()):
    generator = torch.Generator().manual_seed(people)
    corners = torch.rand(people, 2, generator=generator) * 70
    picture = torch.randint(256, (1, 90, 122, 3), generator=generator, dtype=torch.uint8)
    boxes = torch.cat([corners, corners + torch.tensor([12, 24])], dim=1)
    return picture, [PictureLabels(boxes, torch.tensor(ignored, dtype=torch.float32).reshape(-1, 4))]


def trains(network, people=3):
    loss = network(*scene(people))
    loss.backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.requires_grad]
    return 0 < loss < math.inf and all(gradient is not None and gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("people", [0, 1, 500])
@pytest.mark.parametrize(
    "head", [{"stages": 1, "instances": 1, "refine": False}, {"stages": 3, "instances": 2, **PYRAMID}]
)
def test_any_number_of_people_trains(people, head):
    assert trains(tiny_network(**head), people)


def test_nothing_is_learnt_inside_an_ignore_region():
    assert tiny_network()(*scene(0, ignored=[[-500, -500, 500, 500]])) == 0


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"])
def test_any_family_of_backbone(backbone):
    network = tiny_network(backbone=backbone, **PYRAMID)
    maps = network.backbone(scene(0)[0])
    assert [tuple(one.shape[2:]) for one in maps] == [(128 // stride, 128 // stride) for stride in (4, 8, 16, 32)]
    network(*scene(3)).backward()
    assert next(network.backbone.parameters()).grad.abs().sum() > 0


def test_one_level_is_no_pyramid():
    assert trains(tiny_network(strides=(16,), anchor_sizes=(16, 32, 64)))


def test_pretrained_norms_and_early_layers_stay_as_they_are():
    network = tiny_network(backbone="resnet18", pretrained=True, **PYRAMID).train()
    body = network.backbone.body
    learning = {name for name, parameter in body.named_parameters() if parameter.requires_grad}
    assert {name.split(".")[0] for name in learning} == {"layer2", "layer3", "layer4"}
    assert not any("bn" in name for name in learning)
    network(*scene(3))
    assert not body.bn1.running_mean.any()


def test_an_unknown_backbone():
    with pytest.raises(UserError, match="not one of timm's"):
        tiny_network(backbone="resnet17")


def test_a_diverged_network_reaches_its_loss():
    network = tiny_network()
    for parameter in network.heads[0].parameters():
        parameter.data.fill_(math.nan)
    assert network(*scene(3)).isnan()


@pytest.mark.parametrize("set_nms", [True, False])
def test_how_a_set_passes_through_the_cascade(set_nms):
    """Each head says the same for any region, so the path of the one proposal can be followed by hand."""
    network = tiny_network(stages=2, refine=False, kd=0, set_nms=set_nms).eval()
    network.rpn.forward = lambda levels, size, truths: ([torch.tensor([[20.0, 20, 40, 60]])], None)
    # The probability of a person, and a move to the right in widths of the region.
    answers = [[(0.3, -1.0), (0.8, 0.5)], [(0.9, 0.1), (0.5, 0.2)]]
    for head, per_width, stage in zip(network.heads, (10, 20), answers, strict=True):
        for layer, (chance, move) in zip(head.first, stage, strict=True):
            layer.weight.data.zero_()
            layer.bias.data = torch.tensor([0, math.log(chance / (1 - chance)), move * per_width, 0, 0, 0])
    expected = torch.tensor([[32, 20, 52, 60, (0.8 + 0.9) / 2], [34, 20, 54, 60, (0.3 + 0.5) / 2]])
    torch.testing.assert_close(network.detect(scene(0)[0], 0.01)[0], expected if set_nms else expected[:1])
