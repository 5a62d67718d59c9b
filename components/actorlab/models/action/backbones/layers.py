"""The layers of our 3D ResNets.

Frames travel as a batch of images in channels-last order. That memory is also a batch of clips in
channels-last order, so the few convolutions that look along time need no copy.
"""

import torch
from torch import nn
from torch.nn import functional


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

    def __init__(self, conv: nn.Conv2d, span: int, frames: int, time_stride: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(functional.pad(conv.weight.detach()[:, :, None], (0, 0, 0, 0, *[span // 2] * 2)))
        self.bias = conv.bias
        self.norm: FrozenNorm | None = None
        self.span, self.frames, self.time_stride, self.groups = span, frames, time_stride, conv.groups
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
        stride, padding, dilation = (self.time_stride, *self.stride), (reach, *self.padding), (1, *self.dilation)
        clips = functional.conv3d(clips, weight, bias, stride, padding, dilation, self.groups)
        return clips.transpose(1, 2).flatten(0, 1)


class PoolTime(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Cut in the memory's own order, so the gradient comes back channels-last. Only a mask is saved for it."""
        early, late = images.permute(0, 2, 3, 1).unflatten(0, (-1, 2)).unbind(1)
        return torch.where(late > early, late, early).permute(0, 3, 1, 2)
