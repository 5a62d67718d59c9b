"""The interface of a backbone, and the parts that all backbones share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.core.section import Section


class Backbone(nn.Module):
    """A network that turns clips into feature maps. Subclasses set `width`, `stride` and `stages`.

    `forward` takes uint8 RGB of (clips, frames, height, width, 3). It returns maps of (clips, times, rows, columns,
    `width`), in which a step along a row or a column is `stride` pixels.
    """

    width: int
    stride: int
    stages: list[nn.Module]  # first to last: the units of freezing, layer decay and checkpointing


class BackboneSpec(Section):
    """What is needed to rebuild a backbone beside its settings. The model card stores it, as `blueprint`."""

    added_later = ("members",)

    pixel_mean: tuple[float, float, float] = (0.45, 0.45, 0.45)
    pixel_std: tuple[float, float, float] = (0.225, 0.225, 0.225)
    # The ways in which published 3D ResNets differ:
    alpha: int = 4  # fast frames for each slow frame
    lateral_span: int = 7  # the temporal kernel size of SlowFast's lateral convolutions
    lateral_norm: bool = True
    stem_pool_padding: int = 1
    temporal_res4_blocks: int = 23  # how many of the slow path's res4 blocks have a temporal kernel
    fast_temporal_res4_blocks: int = 23
    non_local_group: int = 4  # frames within which I3D's non-local blocks in res3 attend
    non_local_time_pool: bool = True  # SlowFast's non-local blocks pool pairs of frames too
    own_slow_frames: bool = False  # the slow path samples its own frames, as in AlphAction
    # For transformers and custom backbones:
    hub_config: dict[str, Any] = {}  # noqa: RUF012  # a transformers model's configuration
    code: dict[str, str] = {}  # noqa: RUF012  # a custom backbone's files, by path
    members: dict[str, BackboneSpec] = {}  # noqa: RUF012  # of a joined backbone


class Normaliser(nn.Module):
    """Normalises pixels by a mean and a standard deviation, both given as fractions of 255."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std), persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        """Turn uint8 (clips, frames, height, width, 3) into channels-last (clips x frames, 3, height, width)."""
        return torch.addcmul(-self.mean / self.std, clips.flatten(0, 1), 1 / self.std).permute(0, 3, 1, 2)


def pad_to_stride(clips: Tensor, stride: int) -> Tensor:
    """Pad the bottom and the right of (clips, frames, height, width, 3) to whole patches.

    Some transformers would drop a partial patch, and some pad it. An exported graph cannot branch, so it always pads.
    """
    if torch.compiler.is_exporting() or clips.shape[2] % stride or clips.shape[3] % stride:
        return functional.pad(clips, (0, 0, 0, -clips.shape[3] % stride, 0, -clips.shape[2] % stride))
    return clips


def as_maps(images: Tensor, clips: int) -> Tensor:
    """Reshape (clips x times, channels, rows, columns) to (clips, times, rows, columns, channels)."""
    return images.permute(0, 2, 3, 1).unflatten(0, (clips, -1))
