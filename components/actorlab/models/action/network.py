"""Which parts an action model is composed of."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.core.section import Section
from actorlab.models.action.backbones.base import Backbone, BackboneSettings
from actorlab.models.action.batches import ActionBatch, CropInputs, EncodedFeatures, FrameInputs
from actorlab.models.action.heads.context import GRID, BankReading, BankSettings, SceneAttention
from actorlab.models.action.heads.interaction import Interaction, InteractionSettings
from actorlab.models.action.heads.layers import SeededDropout, linear, number_dropouts


class ActionSettings(Section):
    start_from: str | None = Field(
        None,
        description="The weights to start from: the URL or file of released weights, a model's folder, or a `models:/`"
        " URI.",
    )
    backbone: BackboneSettings = BackboneSettings()
    actor: Literal["crop", "roi"] = Field(
        "crop", description="How a person's feature is made: from their own crop, or by RoIAlign on the whole clip."
    )
    roi_aligned: bool = Field(
        True, description="Use RoIAlign's half-pixel correction. Most released weights were trained without it."
    )
    centre: bool = Field(
        False, description="Also pool the middle third of the box, where the person is, as a separate feature."
    )
    temporal: Literal["mean", "motion"] = Field(
        "mean", description="How features are pooled over time. `motion` adds a small learned head over the frames."
    )
    standardise: bool = Field(
        False, description="With a frozen backbone: scale each feature to mean 0 and standard deviation 1."
    )
    scene: Literal["none", "concat", "transformer"] = Field(
        "concat",
        description="How the scene's feature is joined to each person's: not at all, by concatenation or by attention.",
    )
    bank: BankSettings = BankSettings()
    interaction: InteractionSettings = InteractionSettings()
    hidden: tuple[int, ...] = Field((), description="The widths of the ReLU layers before the classifier.")
    dropout: float = Field(0.3, ge=0, lt=1, description="The dropout rate before the classifier.")
    exclusive: tuple[str, ...] = Field(
        (), description="Mutually exclusive classes that share a softmax, such as AVA's poses."
    )
    loss: Literal["plain", "focal"] = Field(
        "plain", description="`plain` is cross-entropy, and `focal` is AIA's focal losses."
    )
    backbone_lr: float = Field(0.1, gt=0, description="The backbone's learning rate, as a multiple of `train.lr`.")
    max_people: int = Field(
        16, ge=1, description="The most people used from one training clip. They are drawn anew each time."
    )

    @model_validator(mode="after")
    def _only_fixed_features_have_fixed_statistics(self) -> Self:
        if self.standardise and not self.frozen:
            raise ValueError("standardise needs `backbone.frozen_stages: all`")
        return self

    @property
    def has_bank(self) -> bool:
        return self.bank.block != "none"

    @property
    def uses_temporal_context(self) -> bool:
        return self.has_bank or self.interaction.has_memory

    @property
    def frozen(self) -> bool:
        return self.backbone.frozen_stages == "all"


# JOINED: An action model: an encoder of pixels, and a head that joins each actor with their context.


class Motion(nn.Module):
    """The temporal head: each channel's mean, a learned filter over time that starts as a trend, and its unrest."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # The filter is a polynomial in time, so it fits any number of frames.
        self.trend, self.bend = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        mean = features.mean(1, keepdim=True)
        change, time = features - mean, torch.linspace(-1, 1, features.shape[1], device=features.device)[:, None]
        filtered = (change * (self.trend * time + self.bend * time**2)).mean(1)
        return torch.cat([mean[:, 0], 2 * filtered, change.abs().mean(1)], dim=1)


class Standardiser(nn.Module):
    """Motion's features are several times fainter than a frame's own, and would otherwise be learnt last."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        deviation, mean = torch.std_mean(features, dim=0, correction=0)
        self.mean, self.deviation = mean, deviation.clamp(min=0.01 * float(deviation.mean()) + 1e-6)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation


class ActionNetwork(nn.Module):
    def __init__(self, settings: ActionSettings, backbone: Backbone, outputs: int, bank_width: int) -> None:
        super().__init__()
        moving = settings.temporal == "motion"
        self.encoder = Encoder(backbone, settings)
        self.motion = Motion(self.encoder.width) if moving else None
        self.actor_width = width = self.encoder.width * (3 if moving else 1)
        self.standardiser = Standardiser(width) if settings.standardise else nn.Identity()
        self.interaction = Interaction(settings.interaction, width) if settings.interaction.blocks else None
        self._joins_scene = settings.scene == "concat"
        self.scene = SceneAttention(width, backbone.width) if settings.scene == "transformer" else None
        width += {"none": 0, "concat": width, "transformer": SceneAttention.width}[settings.scene]
        self.bank = BankReading(settings.bank, width, bank_width) if settings.has_bank else None
        widths = [width + settings.bank.width * settings.has_bank, *settings.hidden]
        self.hidden = nn.ModuleList(linear(inputs, size, std=inputs**-0.5) for inputs, size in pairwise(widths))
        self.dropout = SeededDropout(settings.dropout)
        self.classifier = linear(widths[-1], outputs)
        number_dropouts(self)

    def forward(self, batch: ActionBatch) -> tuple[Tensor, Tensor]:
        """Logits of (people, outputs), and each actor's feature before any context: what a bank or memory keeps."""
        features, seating = self.encode(batch), batch.seating
        actors = joined = self.pool_time_axis(features.actors)
        if self.interaction:
            joined = actors + self.interaction(actors, batch.memory, seating)
        if self._joins_scene:
            # Unlike indexing, index_select sums its gradient in a fixed order on the CPU.
            joined = torch.cat([joined, self.pool_time_axis(features.scenes).index_select(0, seating.clips)], dim=1)
        elif self.scene:
            joined = torch.cat([joined, self.scene(actors, features.scenes.float(), seating)], dim=1)
        if self.bank:
            joined = torch.cat([joined, self.bank(joined, batch.bank, seating)], dim=1)
        for layer in self.hidden:
            joined = layer(joined).relu()
        with torch.autocast(joined.device.type, enabled=False):  # in bf16, many scores would tie
            return self.classifier(self.dropout(joined.float(), seating.person_seeds)), actors.detach()

    def encode(self, batch: ActionBatch) -> EncodedFeatures:
        inputs = batch.inputs
        return inputs if isinstance(inputs, EncodedFeatures) else self.encoder(inputs, batch.seating.clips.shape[0])

    def pool_time_axis(self, features: Tensor) -> Tensor:
        return self.standardiser(self.motion(features.float()) if self.motion else features[:, 0].float())


# JOINED: From pixels to a feature for each actor and each scene.

# A crowd's crops go through the backbone in parts. That bounds memory when no gradients are kept.
PIXELS_AT_ONCE = {"cpu": 4_000_000, "cuda": 50_000_000}
COMPILED_PART = 16  # crops; smaller parts are powers of two as well, so five shapes serve any number of people


class Encoder(nn.Module):
    """It has no weights but the backbone's, so when that is frozen its answers can be kept."""

    def __init__(self, backbone: Backbone, settings: ActionSettings) -> None:
        super().__init__()
        self.backbone, self._settings = backbone, settings
        self.width = backbone.width * (1 + settings.centre)
        self._compiled: Callable[[Tensor], Tensor] | None = None
        self.train()

    def compile_for_training(self) -> None:
        """Validation, whose batches have many shapes, still runs the backbone as it is written."""
        torch.compiler.reset()  # or an earlier trial's shapes would count against its limit of eight
        self._compiled = torch.compile(self.backbone.forward, dynamic=False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self._settings.frozen)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):  # so a batch's makeup never changes a sample
                module.eval()
        return self

    def forward(self, inputs: CropInputs | FrameInputs, people: int) -> EncodedFeatures:
        actors, scenes = [], []
        if isinstance(inputs, CropInputs):
            done = 0
            for clips in self._in_parts(inputs.clips):
                maps, among = self._maps(clips), max(0, people - done)
                done += clips.shape[0]
                actors.append(self._with_centre(maps[:among].mean((2, 3)), maps[:among]))
                scenes.append(self._scene_of(maps[among:]))
        else:
            for clips, rois in zip(*inputs, strict=True):
                maps = self._maps(clips)
                if abs(clips.shape[3] / self.backbone.stride - maps.shape[3]) > 2:
                    found = f"{clips.shape[3]} pixels gave {maps.shape[3]} columns"
                    raise UserError(f"The backbone says that its stride is {self.backbone.stride}, but {found}.")
                actors.append(self._pooled(maps, rois))
                scenes.append(self._scene_of(maps))
        return EncodedFeatures(torch.cat(actors), torch.cat(scenes))

    def _in_parts(self, crops: Tensor) -> Sequence[Tensor]:
        if torch.compiler.is_exporting():  # a graph cannot loop over a number of parts that depends on its input
            return [crops]
        if not (self.training and torch.is_grad_enabled()):
            return crops.split(max(1, PIXELS_AT_ONCE[crops.device.type] // crops.shape[1:4].numel()))
        if not self._compiled:  # ZeRO 3's workers must run the backbone equally often
            return [crops]
        whole, rest = divmod(len(crops), COMPILED_PART)
        return crops.split([COMPILED_PART] * whole + [1 << bit for bit in range(rest.bit_length()) if rest >> bit & 1])

    def _maps(self, clips: Tensor) -> Tensor:
        maps = self._compiled(clips) if self._compiled and self.training else self.backbone(clips)
        return maps.float() if self._settings.temporal == "motion" else maps.mean(1, keepdim=True, dtype=torch.float32)

    def _pooled(self, maps: Tensor, rois: Tensor) -> Tensor:
        from torchvision.ops import roi_align  # here, so that flows that run no network do not wait for it

        planes = maps.permute(0, 1, 4, 2, 3).flatten(1, 2)
        pooled = roi_align(planes, rois, GRID, 1 / self.backbone.stride, aligned=self._settings.roi_aligned)
        pooled = pooled.unflatten(1, (maps.shape[1], -1))
        return self._with_centre(pooled.amax((3, 4)), pooled.permute(0, 1, 3, 4, 2))

    def _scene_of(self, maps: Tensor) -> Tensor:
        if self._settings.scene == "transformer":
            return functional.adaptive_avg_pool2d(maps.mean(1).permute(0, 3, 1, 2), GRID).flatten(2).mT
        return self._with_centre(maps.mean((2, 3)), maps) if self._settings.scene == "concat" else maps[:, :0, 0, 0]

    def _with_centre(self, pooled: Tensor, maps: Tensor) -> Tensor:
        if not self._settings.centre:
            return pooled
        rows, columns = (slice(side // 3, side - side // 3) for side in maps.shape[2:4])
        return torch.cat([pooled, maps[:, :, rows, columns].mean((2, 3))], dim=2)
