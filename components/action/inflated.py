"""Any timm ResNet as a video backbone.

Frames travel through timm's own network as a batch of images in channels-last order. That memory
is also a batch of clips in channels-last order, so the few convolutions that look along time need no copy.
"""

from itertools import pairwise

import timm
import torch
from pydantic import Field
from torch import nn
from torch.nn import functional

from actorlab.components.errors import UserError
from actorlab.components.section import Section

STAGES = ("conv1", "layer1", "layer2", "layer3", "layer4")


class BackboneSettings(Section):
    name: str = Field("resnet50.a1_in1k", description="A timm ResNet")
    pretrained: bool = Field(True, description="Start from its image weights")
    temporal_kernels: tuple[int, int, int, int, int] = Field(
        (1, 3, 3, 3, 3), description="Frames that the stem, and each block of the four stages, looks at"
    )
    halve_time: bool = Field(True, description="Max-pool pairs of frames after the first stage, as I3D does")
    dilate: bool = Field(False, description="Keep the last stage at 1/16 resolution, as the paper does")
    frozen_stages: int = Field(0, ge=0, le=5, description="How many of those five parts do not train")


class FrozenNorm(nn.Module):
    """Batch normalisation with fixed statistics, so a batch's makeup never changes a sample's output."""

    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, norm: nn.BatchNorm2d, trainable: bool) -> None:
        super().__init__()
        self.weight, self.bias = norm.weight.requires_grad_(trainable), norm.bias.requires_grad_(trainable)
        self.register_buffer("mean", norm.running_mean)
        self.register_buffer("variance", norm.running_var)
        self.eps = norm.eps

    def scale_and_shift(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale = self.weight * torch.rsqrt(self.variance + self.eps)
        return scale, self.bias - self.mean * scale

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scale, shift = (term.to(images.dtype)[:, None, None] for term in self.scale_and_shift())
        return torch.addcmul(shift, images, scale)


class InflatedConv(nn.Module):
    """A 2D convolution that may look along time, with the frozen norm after it folded into its weight.

    The 2D kernel becomes the middle slice and the others start at zero, so until it is trained the
    network gives each frame the features of the image model.
    """

    def __init__(self, conv: nn.Conv2d, span: int, frames: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(functional.pad(conv.weight.detach()[:, :, None], (0, 0, 0, 0, *[span // 2] * 2)))
        self.bias = conv.bias
        self.norm: FrozenNorm | None = None
        self.span, self.frames, self.groups = span, frames, conv.groups
        self.stride, self.padding, self.dilation = conv.stride, conv.padding, conv.dilation

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        weight: torch.Tensor = self.weight
        bias: torch.Tensor | None = self.bias
        if self.norm is not None:
            scale, shift = self.norm.scale_and_shift()
            weight, bias = (weight * scale.view(-1, 1, 1, 1, 1), shift if bias is None else shift + bias * scale)
        if self.span == 1:
            return functional.conv2d(
                images, weight[:, :, 0], bias, self.stride, self.padding, self.dilation, self.groups
            )
        assert not isinstance(self.padding, str)
        clips = images.unflatten(0, (-1, self.frames)).transpose(1, 2)
        reach = self.span // 2
        if self.frames < self.span:  # left to pad so short a clip, torch's bf16 CPU kernel gives wrong gradients
            clips, reach = functional.pad(clips, (0, 0, 0, 0, reach, reach)), 0
        stride, padding, dilation = (1, *self.stride), (reach, *self.padding), (1, *self.dilation)
        clips = functional.conv3d(clips, weight, bias, stride, padding, dilation, self.groups)
        return clips.transpose(1, 2).flatten(0, 1)


class PoolTime(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.maximum(images[0::2], images[1::2])


class InflatedResNet(nn.Module):
    """uint8 RGB clips of (clips, frames, height, width, 3) in, one feature vector for each clip out."""

    pixel_mean: torch.Tensor
    pixel_std: torch.Tensor

    def __init__(self, settings: BackboneSettings, frames: int, download: bool) -> None:
        """`download` is false when saved weights are about to be loaded."""
        super().__init__()
        _check(settings, frames)
        self.resnet = _image_model(settings, download)
        self.width = self.resnet.num_features
        for name in ("mean", "std"):
            self.register_buffer(f"pixel_{name}", 255 * torch.tensor(self.resnet.pretrained_cfg[name]))  # type: ignore[index]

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
        for name in STAGES[: settings.frozen_stages]:
            self.resnet.get_submodule(name).requires_grad_(False)

    def forward(self, clips: torch.Tensor) -> torch.Tensor:
        images = torch.addcmul(-self.pixel_mean / self.pixel_std, clips.flatten(0, 1), 1 / self.pixel_std)
        features = self.resnet.forward_features(images.permute(0, 3, 1, 2))
        return features.mean((2, 3)).unflatten(0, (len(clips), -1)).mean(1)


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
