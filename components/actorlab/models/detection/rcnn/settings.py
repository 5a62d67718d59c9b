"""The shape of the network, and how it is taught."""

from itertools import pairwise
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from actorlab.core.section import Section


class NetworkSettings(Section):
    added_later = ("torchvision_geometry", "other_classes")

    backbone: str = Field("resnet50.a1_in1k", description="A timm model")
    pretrained: bool = Field(True, description="Start from its image weights")
    frozen_stride: int = Field(4, ge=0, description="A pretrained backbone does not train up to this stride")
    strides: tuple[PositiveInt, ...] = Field(
        (4, 8, 16, 32), min_length=1, description="Of the pyramid's levels; a single one is no FPN"
    )
    channels: int = Field(256, ge=1, description="Of each level")
    anchor_sizes: tuple[PositiveInt, ...] = Field(
        (32, 64, 128, 256, 512), min_length=1, description="Dealt evenly to the levels; one too many adds a level"
    )
    anchor_ratios: tuple[PositiveFloat, ...] = Field((1, 2, 3), min_length=1, description="Height over width")
    proposals: int = Field(1000, ge=1, le=5000, description="Kept from each picture; twice as many in training")
    sampled_proposals: int = Field(512, ge=2, description="Of those, how many the heads train on")
    pool_size: int = Field(7, ge=1, description="Side of the RoIAlign grid")
    hidden: int = Field(1024, ge=1, description="Width of the heads")
    stages: int = Field(3, ge=1, le=3, description="Of the cascade; 1 is Faster R-CNN")
    instances: int = Field(2, ge=1, le=3, description="People for each proposal; 1 is the plain head, with no EMD")
    refine: bool = Field(True, description="Predict again, from the feature and the first prediction")
    set_nms: bool = Field(True, description="Boxes from one proposal never suppress each other")
    nms_iou: float = Field(0.5, gt=0, le=1, description="A box suppresses those that it overlaps by more than this")
    kd: float = Field(0.1, ge=0, le=0.5, description="The share of KD regularisation in the class loss")
    crowddet_geometry: bool = Field(False, description="CrowdDet's anchors, box widths and upsampling, for its weights")
    torchvision_geometry: bool = Field(False, description="torchvision's RoIAlign and proposals; its weights set this")
    other_classes: int = Field(0, ge=0, description="Outputs that count as background; COCO's weights bring 89")

    def starting_from(self, source: NetworkSettings) -> Self:
        """With the settings that come with the source's weights."""
        inherited = ("torchvision_geometry", "other_classes")
        return self.model_copy(update={key: getattr(source, key) for key in inherited if getattr(source, key)})

    @property
    def extra_level(self) -> bool:
        """Whether proposals also come from a level twice as coarse as the backbone's last."""
        return len(self.strides) > 1 and len(self.anchor_sizes) == len(self.strides) + 1

    @property
    def anchor_strides(self) -> tuple[int, ...]:
        return (*self.strides, 2 * self.strides[-1]) if self.extra_level else self.strides

    @model_validator(mode="after")
    def _levels_fit(self) -> Self:
        if self.strides[0].bit_count() != 1 or any(coarse != 2 * fine for fine, coarse in pairwise(self.strides)):
            raise ValueError(f"strides must be consecutive powers of two, such as [8, 16], not {list(self.strides)}")
        if len(self.anchor_sizes) % len(self.anchor_strides):
            raise ValueError(f"{len(self.anchor_sizes)} anchor_sizes cannot be dealt to {len(self.strides)} strides")
        if self.crowddet_geometry and self.torchvision_geometry:
            raise ValueError("crowddet_geometry and torchvision_geometry exclude each other")
        return self
