"""What a backbone is told, and what it must do."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, JsonValue, model_validator
from torch import Tensor, nn

from actorlab.core.section import Section

Kind = Literal["inflated", "i3d", "slowfast", "videomae", "frames", "custom"]
# The settings that only some kinds read.
READERS = {
    "name": ("inflated", "videomae", "frames", "custom"),
    "temporal_kernels": ("inflated",),
    "halve_time": ("inflated",),
    "dilate": ("inflated", "i3d", "slowfast"),
    "depth": ("i3d", "slowfast"),
    "non_local": ("i3d", "slowfast"),
    "alpha": ("slowfast",),
    "options": ("custom",),
}


class BackboneSettings(Section):
    added_later = ("alpha",)

    kind: Kind = Field("inflated", description="The backbone's architecture.")
    name: str = Field(
        "resnet50.a1_in1k",
        description="A timm model, a transformers model or folder, or a custom backbone's `module:Class`.",
    )
    pretrained: bool = Field(
        True, description="Start from pretrained weights. `i3d` and `slowfast` get theirs from `action.start_from`."
    )
    temporal_kernels: tuple[int, int, int, int, int] = Field(
        (1, 3, 3, 3, 3),
        description="For `inflated`: the temporal kernel size of the stem, and of the blocks in each of the four "
        "stages.",
    )
    halve_time: bool = Field(
        True, description="For `inflated`: max-pool pairs of frames after the first stage, as I3D does."
    )
    dilate: bool = Field(
        False, description="Dilate a ResNet's last stage to keep it at 1/16 resolution, as the papers do."
    )
    depth: Literal[50, 101] = Field(50, description="For `i3d` and `slowfast`: the ResNet's depth.")
    non_local: bool = Field(False, description="For `i3d` and `slowfast`: add non-local blocks.")
    alpha: int | None = Field(
        None,
        ge=1,
        description="For `slowfast`: the number of fast frames for each slow one. `null` uses the value of the "
        "starting weights, or 4.",
    )
    options: dict[str, JsonValue] = Field({}, description="For `custom`: keyword arguments for your backbone's class.")
    frozen_stages: int | Literal["all"] = Field(
        0, description="The number of stages that do not train. With `all`, features are computed once and cached."
    )
    layer_decay: float = Field(
        1, gt=0, le=1, description="Each stage's learning rate, as a fraction of the next stage's."
    )
    checkpointing: bool = Field(
        False, description="Recompute each stage's activations in the backward pass, to save memory."
    )

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for key, kinds in READERS.items():
            if self.kind not in kinds and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"a backbone of kind {self.kind} does not read `{key}`")
        if self.frozen_stages != "all" and self.frozen_stages < 0:
            raise ValueError("frozen_stages is a count from 0, or `all`")
        return self


class BackboneSpec(Section):
    """What a backbone needs beside its settings, found once and kept in the model's card."""

    pixel_mean: tuple[float, float, float] = (0.45, 0.45, 0.45)
    pixel_std: tuple[float, float, float] = (0.225, 0.225, 0.225)
    alpha: int = 4  # from here to own_slow_frames, these are how released 3D ResNets differ
    lateral_span: int = 7
    lateral_norm: bool = True
    stem_pool_padding: int = 1
    temporal_res4_blocks: int = 23  # how many of the slow path's look along time
    fast_temporal_res4_blocks: int = 23
    non_local_group: int = 4  # frames within which I3D's non-local blocks in res3 attend
    non_local_time_pool: bool = True  # SlowFast's non-local blocks pool pairs of frames too
    own_slow_frames: bool = False
    hub_config: dict[str, Any] = {}  # noqa: RUF012
    code: dict[str, str] = {}  # noqa: RUF012  # a custom backbone's files, by path


class Backbone(nn.Module):
    """Subclasses set `width`, `stride` and `stages`, and define `forward`.

    `forward` takes uint8 RGB of (clips, frames, height, width, 3). It returns maps of (clips, times, rows, columns,
    `width`), in which a step along a row or a column is `stride` pixels.
    """

    width: int
    stride: int
    stages: list[nn.Module]  # from first to last: what is frozen, given its own rate, or recomputed


class Normaliser(nn.Module):
    """uint8 clips in; all their frames out, as a batch of images in channels-last order."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std), persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        return torch.addcmul(-self.mean / self.std, clips.flatten(0, 1), 1 / self.std).permute(0, 3, 1, 2)


def as_maps(images: Tensor, clips: int) -> Tensor:
    """From (clips x times, channels, rows, columns) to what `Backbone.forward` returns."""
    return images.permute(0, 2, 3, 1).unflatten(0, (clips, -1))
