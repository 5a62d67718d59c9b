from pathlib import Path

import pytest
import timm
import torch

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import BackboneSpec
from actorlab.models.action.backbones.build import BackboneSettings, build_backbone
from actorlab.models.action.backbones.resnet3d import InflatedConv


def image_features(model, clips):
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    images = ((clips.flatten(0, 1) / 255 - mean) / std).permute(0, 3, 1, 2)
    return model.eval()(images).unflatten(0, (len(clips), -1)).mean(1)


def inflated(settings, frames=4, download=False):
    return build_backbone(settings, BackboneSpec(), frames, Path() if download else None)


def random_clips(frames=4):
    return torch.randint(0, 256, (2, frames, 64, 64, 3), dtype=torch.uint8, generator=torch.manual_seed(0))


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet26d", "resnext50_32x4d", "ecaresnet26t", "resnetblur18", "resnetrs50", "resnet50_gn"]
)
def test_any_resnet_starts_as_its_image_model(monkeypatch, name):
    def with_random_norms(*arguments, **options):
        torch.manual_seed(0)
        model = create(*arguments, **options)
        for key, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor.uniform_(*((-0.2, 0.2) if key.endswith(("bias", "mean")) else (0.5, 1)))
        return model

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", with_random_norms)
    settings = BackboneSettings(name=name, temporal_kernels=(5, 3, 3, 3, 3), halve_time=False)
    backbone, clips = inflated(settings).train(), random_clips()
    expected = image_features(with_random_norms(name, num_classes=0), clips)
    torch.testing.assert_close(
        backbone(clips).mean((1, 2, 3)), expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item()
    )


@pytest.mark.slow
def test_real_pretrained_weights():
    backbone = inflated(BackboneSettings(name="resnet18.a1_in1k"), download=True)
    still = random_clips(1).expand(-1, 4, -1, -1, -1)
    expected = image_features(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0), still)
    torch.testing.assert_close(backbone(still).mean((1, 2, 3)), expected, rtol=1e-3, atol=1e-4)


def test_time_is_mixed_within_a_clip_and_never_across_clips():
    backbone = inflated(BackboneSettings(name="resnet10t", pretrained=False))
    for parameter in backbone.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    clips = random_clips()
    together = backbone(clips)
    torch.testing.assert_close(together[1:], backbone(clips[1:]), rtol=1e-4, atol=1e-5)
    assert (together - backbone(clips.flip(1))).mean(1).abs().max() > 1e-4


@pytest.mark.parametrize("span", [3, 5, 7])
@pytest.mark.parametrize("frames", range(1, 9))
@pytest.mark.slow
def test_bf16_gradients_at_any_clip_length(span, frames):
    conv = InflatedConv(torch.nn.Conv2d(32, 48, 3, padding=1, bias=False), span, frames)
    images = torch.randn(20 * frames, 8, 8, 32, generator=torch.manual_seed(0)).permute(0, 3, 1, 2)
    (exact,) = torch.autograd.grad(conv(images).sum(), conv.weight)
    with torch.autocast("cpu", torch.bfloat16):
        (rough,) = torch.autograd.grad(conv(images).float().sum(), conv.weight)
    assert (rough - exact).abs().max() < 0.03 * exact.abs().max()


def test_what_trains():
    backbone = build_backbone(BackboneSettings(name="resnet18", frozen_stages=3), BackboneSpec(), 4, None)
    trained = [name for name, parameter in backbone.resnet.named_parameters() if parameter.requires_grad]
    assert {name.split(".")[0] for name in trained} == {"layer3", "layer4"}
    assert not any("norm" in name for name in trained)


@pytest.mark.parametrize(
    ("settings", "frames", "message"),
    [
        ({"name": "vit_tiny_patch16_224"}, 4, "not one of timm's ResNets"),
        ({"temporal_kernels": (1, 2, 1, 1, 1)}, 4, "must be odd"),
        ({}, 3, "even clip.frames"),
    ],
)
def test_bad_settings(settings, frames, message):
    with pytest.raises(UserError, match=message):
        inflated(BackboneSettings(**settings), frames)
