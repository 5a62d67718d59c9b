"""Any timm ResNet, inflated into a video backbone."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import Backbone, Normaliser, as_maps
from actorlab.models.action.backbones.resnet3d import FrozenBatchNorm, InflatedConv, TemporalMaxPool

STAGES = ("conv1", "layer1", "layer2", "layer3", "layer4")


class InflatedResNet(Backbone):
    """A timm ResNet in which the stem and the first convolution of each block have a temporal kernel."""

    def __init__(
        self,
        name: str,
        frames: int,
        *,
        temporal_kernels: tuple[int, ...],
        halve_time: bool,
        dilate: bool,
        download: bool,
        train_norms: bool,
    ) -> None:
        super().__init__()
        if any(span < 1 or span % 2 == 0 for span in temporal_kernels):
            raise UserError(f"action.backbone.temporal_kernels must be odd, not {list(temporal_kernels)}.")
        if halve_time and frames % 2:
            raise UserError(f"action.backbone.halve_time needs an even clip.frames, not {frames}.")
        self.stride = 16 if dilate else 32
        self.resnet = _create_resnet(name, download, self.stride)
        self.width, pixels = self.resnet.num_features, self.resnet.pretrained_cfg
        self.normalise = Normaliser(pixels["mean"], pixels["std"])

        spans = {}
        for number, (stage_name, span) in enumerate(zip(STAGES, temporal_kernels, strict=True)):
            stage = self.resnet.get_submodule(stage_name)
            frames_here = frames // 2 if halve_time and number > 1 else frames
            for block in stage.children() if number else [stage]:
                first_conv = next(module for module in block.modules() if isinstance(module, nn.Conv2d))
                spans[first_conv] = span, frames_here
        _inflate(self.resnet, spans, train_norms)
        if halve_time:
            self.resnet.get_submodule("layer1").add_module("pool_time", TemporalMaxPool())
        self.stages = [self.resnet.get_submodule(stage_name) for stage_name in STAGES]

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        """Return the last stage's maps, as (clips, times, rows, columns, width)."""
        return as_maps(self.resnet.forward_features(self.normalise(clips)), clips.shape[0])


def _create_resnet(name: str, download: bool, stride: int) -> Any:
    import timm  # here, because it takes two seconds

    if not timm.models.is_model_in_modules(name, ["resnet"]):
        raise UserError(f"{name} is not one of timm's ResNets. timm.list_models(module='resnet') lists them.")
    try:
        return timm.create_model(name, pretrained=download, num_classes=0, output_stride=stride)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot get the weights of {name}: {error}") from error


def _inflate(parent: nn.Module, spans: dict[nn.Conv2d, tuple[int, int]], train_norms: bool) -> None:
    """Replace convolutions and batch norms in place, and fold each norm into the convolution before it.

    `spans` has the temporal kernel size and the number of frames of the convolutions that become 3D. In timm's ResNets,
    a norm that is listed after a convolution also runs after it.
    """
    for name, child in list(parent.named_children()):
        if type(child) is nn.Conv2d:
            setattr(parent, name, InflatedConv(child, *spans.get(child, (1, 1))))
        elif type(child) is nn.BatchNorm2d:
            setattr(parent, name, FrozenBatchNorm(child, train_norms))
        else:
            _inflate(child, spans, train_norms)
    for (_, before), (name, child) in pairwise(list(parent.named_children())):
        conv = before[-1] if isinstance(before, nn.Sequential) else before
        if isinstance(conv, InflatedConv) and isinstance(child, FrozenBatchNorm):
            conv.norm = child
            setattr(parent, name, nn.Identity())
