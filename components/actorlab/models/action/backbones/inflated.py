"""Any timm ResNet as a video backbone."""

from itertools import pairwise
from typing import Any

import timm
import torch
from torch import nn

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import Backbone, BackboneSettings, Normaliser, as_maps
from actorlab.models.action.backbones.resnet3d import FrozenNorm, InflatedConv, PoolTime

STAGES = ("conv1", "layer1", "layer2", "layer3", "layer4")


class InflatedResNet(Backbone):
    def __init__(self, settings: BackboneSettings, frames: int, download: bool) -> None:
        """`download` is false when saved weights are about to be loaded."""
        super().__init__()
        _check(settings, frames)
        self.resnet = _image_model(settings, download)
        self.width, self.stride = self.resnet.num_features, 16 if settings.dilate else 32
        pixels: Any = self.resnet.pretrained_cfg
        self.normalise = Normaliser(pixels["mean"], pixels["std"])

        spans = {}
        for number, (name, span) in enumerate(zip(STAGES, settings.temporal_kernels, strict=True)):
            stage = self.resnet.get_submodule(name)
            frames_here = frames // 2 if settings.halve_time and number > 1 else frames
            for block in stage.children() if number else [stage]:
                first_conv = next(module for module in block.modules() if isinstance(module, nn.Conv2d))
                spans[first_conv] = span, frames_here
        # Without pretrained statistics there is nothing to preserve, and the residual scales start at zero.
        _convert(self.resnet, spans, train_norms=not settings.pretrained)
        if settings.halve_time:
            self.resnet.get_submodule("layer1").add_module("pool_time", PoolTime())
        self.stages = [self.resnet.get_submodule(name) for name in STAGES]

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        return as_maps(self.resnet.forward_features(self.normalise(clips)), clips.shape[0])


def _check(settings: BackboneSettings, frames: int) -> None:
    if any(span < 1 or span % 2 == 0 for span in settings.temporal_kernels):
        raise UserError(f"action.backbone.temporal_kernels must be odd, not {list(settings.temporal_kernels)}.")
    if settings.halve_time and frames % 2:
        raise UserError(f"action.backbone.halve_time needs an even clip.frames, not {frames}.")


def _image_model(settings: BackboneSettings, download: bool) -> timm.models.ResNet:
    if not timm.models.is_model_in_modules(settings.name, ["resnet"]):
        raise UserError(f"{settings.name} is not one of timm's ResNets; timm.list_models(module='resnet') has them.")
    try:
        model = timm.create_model(
            settings.name,
            pretrained=settings.pretrained and download,
            num_classes=0,
            output_stride=16 if settings.dilate else 32,
        )
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot get the weights of {settings.name}: {error}") from error
    assert isinstance(model, timm.models.ResNet)
    return model


def _convert(parent: nn.Module, spans: dict[nn.Conv2d, tuple[int, int]], train_norms: bool) -> None:
    """Swap in our convolutions and norms. In timm's ResNets, a norm listed after a convolution runs after it."""
    for name, child in list(parent.named_children()):
        if type(child) is nn.Conv2d:
            setattr(parent, name, InflatedConv(child, *spans.get(child, (1, 1))))
        elif type(child) is nn.BatchNorm2d:
            setattr(parent, name, FrozenNorm(child, train_norms))
        else:
            _convert(child, spans, train_norms)
    for (_, before), (name, child) in pairwise(list(parent.named_children())):
        conv = before[-1] if isinstance(before, nn.Sequential) else before
        if isinstance(conv, InflatedConv) and isinstance(child, FrozenNorm):
            conv.norm = child
            setattr(parent, name, nn.Identity())
