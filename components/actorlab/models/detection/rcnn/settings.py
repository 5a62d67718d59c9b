"""The settings of the Cascade R-CNN network. This module can be imported without torchvision."""

from itertools import pairwise
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from actorlab.core.section import Section


class NetworkSettings(Section):
    """The architecture of the detector's network, and the options of its loss and its NMS."""

    added_later = ("torchvision_geometry", "other_classes")

    backbone: str = Field("resnet50.a1_in1k", description="The name of a timm model.")
    pretrained: bool = Field(True, description="Start the backbone from its pretrained image weights.")
    frozen_stride: int = Field(4, ge=0, description="A pretrained backbone's layers up to this stride do not train.")
    strides: tuple[PositiveInt, ...] = Field(
        (4, 8, 16, 32),
        min_length=1,
        description="The strides of the feature pyramid's levels. With a single one there is no FPN.",
    )
    channels: int = Field(256, ge=1, description="The number of channels in each pyramid level.")
    anchor_sizes: tuple[PositiveInt, ...] = Field(
        (32, 64, 128, 256, 512),
        min_length=1,
        description="Anchor sizes in pixels, divided evenly among the levels. One more size than `strides` adds a "
        "coarser level.",
    )
    anchor_ratios: tuple[PositiveFloat, ...] = Field(
        (1, 2, 3), min_length=1, description="The anchors' aspect ratios, as height over width."
    )
    proposals: int = Field(
        1000,
        ge=1,
        le=5000,
        description="The number of RPN proposals kept from each image. Training keeps twice as many.",
    )
    sampled_proposals: int = Field(
        512, ge=2, description="The number of each image's proposals that the heads train on."
    )
    pool_size: int = Field(7, ge=1, description="The side of RoIAlign's output grid.")
    hidden: int = Field(1024, ge=1, description="The width of the heads' hidden layers.")
    stages: int = Field(3, ge=1, le=3, description="The number of cascade stages. 1 is Faster R-CNN.")
    instances: int = Field(
        2,
        ge=1,
        le=3,
        description="The number of people predicted from each proposal. 1 is the plain head, with no EMD loss.",
    )
    refine: bool = Field(True, description="Predict a second time, from the RoI feature and the first prediction.")
    set_nms: bool = Field(True, description="Use Set NMS, in which boxes from one proposal never suppress each other.")
    nms_iou: float = Field(0.5, gt=0, le=1, description="The IoU above which NMS suppresses a box.")
    kd: float = Field(
        0.1,
        ge=0,
        le=0.5,
        description="The weight of knowledge distillation (KD) regularisation in the classification loss.",
    )
    crowddet_geometry: bool = Field(
        False, description="Use CrowdDet's anchors, box widths and upsampling, which its released weights need."
    )
    torchvision_geometry: bool = Field(
        False, description="Use torchvision's RoIAlign and proposals. Starting from its weights sets this."
    )
    other_classes: int = Field(
        0, ge=0, description="The number of further class outputs, which count as background. COCO's weights have 89."
    )

    def starting_from(self, source: NetworkSettings) -> Self:
        """Return these settings with the options that the source's weights require."""
        inherited = ("torchvision_geometry", "other_classes")
        return self.model_copy(update={key: getattr(source, key) for key in inherited if getattr(source, key)})

    @property
    def extra_level(self) -> bool:
        """Whether proposals also come from a level twice as coarse as the backbone's last."""
        return len(self.strides) > 1 and len(self.anchor_sizes) == len(self.strides) + 1

    @property
    def anchor_strides(self) -> tuple[int, ...]:
        """The strides of the levels that have anchors, including any extra level."""
        return (*self.strides, 2 * self.strides[-1]) if self.extra_level else self.strides

    @model_validator(mode="after")
    def _levels_fit(self) -> Self:
        if self.strides[0].bit_count() != 1 or any(coarse != 2 * fine for fine, coarse in pairwise(self.strides)):
            raise ValueError(f"strides must be consecutive powers of two, such as [8, 16], not {list(self.strides)}")
        if len(self.anchor_sizes) % len(self.anchor_strides):
            raise ValueError(
                f"{len(self.anchor_sizes)} anchor_sizes cannot be divided evenly among {len(self.strides)} strides"
            )
        if self.crowddet_geometry and self.torchvision_geometry:
            raise ValueError("crowddet_geometry and torchvision_geometry cannot both be true")
        return self
