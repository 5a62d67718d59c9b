"""The action network: an encoder of pixels, and a head that classifies each actor in their context."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.core.section import Section
from actorlab.models.action.backbones.base import Backbone
from actorlab.models.action.backbones.build import BackboneSettings
from actorlab.models.action.batches import ActionBatch, CropInputs, EncodedFeatures, FrameInputs
from actorlab.models.action.heads.context import GRID_SIZE, BankSettings, FeatureBankOperator, SceneAttention
from actorlab.models.action.heads.interaction import InteractionAggregation, InteractionSettings
from actorlab.models.action.heads.layers import (
    AttentivePooling,
    MotionPooling,
    SeededDropout,
    Standardiser,
    linear,
    number_dropouts,
)
from actorlab.models.action.heads.zero_shot import Phrases, ZeroShotHead

# A crowd's crops go through the backbone in chunks, which bounds memory when no gradients are kept.
MAX_PIXELS_PER_PASS = {"cpu": 4_000_000, "cuda": 50_000_000}
TOKEN_GRID = 4  # attentive pooling reads this many rows and columns at each time
COMPILED_CHUNK = 16  # crops; smaller chunks are powers of two as well, so five shapes serve any number of people


class ActionSettings(Section):
    """The `action` settings, which say what an action network is composed of."""

    added_later = ("moments", "zero_shot", "phrases")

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
    moments: bool = Field(
        False,
        description="Also pool how far right and how far down each feature lies. With `temporal: motion`, this tells "
        "the direction of a movement.",
    )
    temporal: Literal["mean", "motion", "attention"] = Field(
        "mean",
        description="How features are pooled over time. `motion` adds a small learned head over the frames, and "
        "`attention` learns which times and places to read.",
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
    zero_shot: bool = Field(
        False,
        description="With an `xclip` or `siglip` backbone: add to each class's score how well its name fits the clip.",
    )
    phrases: dict[str, Phrases] = Field(
        {}, description='For `zero_shot`: phrases to use in place of a class\'s name. Each completes "a person ...".'
    )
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
    def _standardise_needs_frozen_backbone(self) -> Self:
        if self.standardise and not self.frozen:
            raise ValueError("standardise needs `backbone.frozen_stages: all`")
        return self

    @model_validator(mode="after")
    def _attention_has_no_centre(self) -> Self:
        if (self.centre or self.moments) and self.temporal == "attention":
            raise ValueError("`temporal: attention` chooses its own places, so centre and moments must be false")
        return self

    @model_validator(mode="after")
    def _zero_shot_needs_embeddings(self) -> Self:
        if self.phrases and not self.zero_shot:
            raise ValueError("phrases works only with `zero_shot: true`")
        if self.zero_shot and not any(part.kind in ("xclip", "siglip") for part in self.backbone.parts):
            raise ValueError("zero_shot needs a backbone of kind xclip or siglip, so with another set it to false")
        if self.zero_shot and self.actor != "crop":
            raise ValueError("zero_shot needs `actor: crop`, so with `actor: roi` set action.zero_shot to false")
        return self

    @property
    def has_bank(self) -> bool:
        """Whether the network reads a long-term feature bank."""
        return self.bank.block != "none"

    @property
    def uses_temporal_context(self) -> bool:
        """Whether the network reads the people of other seconds, from a bank or a memory."""
        return self.has_bank or self.interaction.has_memory

    @property
    def frozen(self) -> bool:
        """Whether the whole backbone is frozen."""
        return self.backbone.frozen_stages == "all"


class ActionNetwork(nn.Module):
    """Classifies each person's actions from their own feature and, as configured, from others, the scene and a bank."""

    def __init__(
        self,
        settings: ActionSettings,
        backbone: Backbone,
        outputs: int,
        bank_width: int,
        zero_shot: ZeroShotHead | None = None,
    ) -> None:
        super().__init__()
        has_motion = settings.temporal == "motion"
        self.encoder = Encoder(backbone, settings)
        self.motion = MotionPooling(self.encoder.width) if has_motion else None
        self.attention = AttentivePooling(self.encoder.width) if settings.temporal == "attention" else None
        self.actor_width = width = self.encoder.width * (3 if has_motion else 1)
        self.standardiser = Standardiser(width) if settings.standardise else nn.Identity()
        self.interaction = InteractionAggregation(settings.interaction, width) if settings.interaction.blocks else None
        self._concat_scene = settings.scene == "concat"
        self.scene = SceneAttention(width, backbone.width) if settings.scene == "transformer" else None
        width += {"none": 0, "concat": width, "transformer": SceneAttention.width}[settings.scene]
        self.bank = FeatureBankOperator(settings.bank, width, bank_width) if settings.has_bank else None
        widths = [width + settings.bank.width * settings.has_bank, *settings.hidden]
        self.hidden = nn.ModuleList(linear(inputs, size, std=inputs**-0.5) for inputs, size in pairwise(widths))
        self.dropout = SeededDropout(settings.dropout)
        self.classifier = linear(widths[-1], outputs, std=0 if zero_shot else 0.01)  # so as to start from its scores
        self.zero_shot = zero_shot
        number_dropouts(self)

    def forward(self, batch: ActionBatch) -> tuple[Tensor, Tensor]:
        """Return logits of (people, outputs) and actor features of (people, `actor_width`).

        The features are detached and have no context in them. They are what a bank or a memory stores.
        """
        features, actor_index = self.encode(batch), batch.actor_index
        actors = joined = self.pool_time_axis(features.actors)
        if self.interaction:
            joined = actors + self.interaction(actors, batch.memory, actor_index)
        if self._concat_scene:
            # Unlike indexing, index_select sums its gradient in a fixed order on the CPU.
            joined = torch.cat([joined, self.pool_time_axis(features.scenes).index_select(0, actor_index.clips)], dim=1)
        elif self.scene:
            joined = torch.cat([joined, self.scene(actors, features.scenes.float(), actor_index)], dim=1)
        if self.bank:
            joined = torch.cat([joined, self.bank(joined, batch.bank, actor_index)], dim=1)
        for layer in self.hidden:
            joined = layer(joined).relu()
        with torch.autocast(joined.device.type, enabled=False):  # in bf16, many scores would tie
            logits = self.classifier(self.dropout(joined.float(), actor_index.person_seeds))
            return self.zero_shot(features.actors, logits) if self.zero_shot else logits, actors.detach()

    def encode(self, batch: ActionBatch) -> EncodedFeatures:
        """Run the encoder, unless the batch holds features already."""
        inputs = batch.inputs
        return inputs if isinstance(inputs, EncodedFeatures) else self.encoder(inputs, batch.actor_index.clips.shape[0])

    def pool_time_axis(self, features: Tensor) -> Tensor:
        """Reduce (n, times, encoder width) to (n, `actor_width`), and standardise it if that is configured."""
        pooling = self.motion or self.attention
        return self.standardiser(pooling(features.float()) if pooling else features[:, 0].float())


class Encoder(nn.Module):
    """Runs the backbone, and pools its maps into a feature for each actor and each scene.

    It has no weights but the backbone's, so its outputs can be cached when the backbone is frozen.
    """

    def __init__(self, backbone: Backbone, settings: ActionSettings) -> None:
        super().__init__()
        self.backbone, self._settings = backbone, settings
        self.width = backbone.width * (1 + settings.centre + 2 * settings.moments)
        self._compiled: Callable[[Tensor], Tensor] | None = None
        self.train()

    def compile_for_training(self) -> None:
        """Compile the backbone for training only, since validation batches have too many shapes."""
        torch.compiler.reset()  # or an earlier trial's shapes would count against its limit of eight
        self._compiled = torch.compile(self.backbone.forward, dynamic=False)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. Batch norms and a frozen backbone always stay in evaluation mode."""
        super().train(mode and not self._settings.frozen)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):  # so that a sample never depends on its batch
                module.eval()
        return self

    def forward(self, inputs: CropInputs | FrameInputs, people: int) -> EncodedFeatures:
        """Encode a batch that has `people` actors. Any further crops are scenes."""
        actors, scenes = [], []
        if isinstance(inputs, CropInputs):
            done = 0
            for clips in self._split_crops(inputs.clips):
                maps, actor_count = self._run_backbone(clips), max(0, people - done)
                done += clips.shape[0]
                actors.append(self._pool_space(maps[:actor_count]))
                scenes.append(self._pool_scene(maps[actor_count:]))
        else:
            for clips, rois in zip(*inputs, strict=True):
                maps = self._run_backbone(clips)
                if abs(clips.shape[3] / self.backbone.stride - maps.shape[3]) > 2:
                    found = f"{clips.shape[3]} pixels gave {maps.shape[3]} columns"
                    raise UserError(f"The backbone says that its stride is {self.backbone.stride}, but {found}.")
                actors.append(self._pool_rois(maps, rois))
                scenes.append(self._pool_scene(maps))
        return EncodedFeatures(torch.cat(actors), torch.cat(scenes))

    def _split_crops(self, crops: Tensor) -> Sequence[Tensor]:
        if torch.compiler.is_exporting():  # a graph cannot loop over a number of chunks that depends on its input
            return [crops]
        if not (self.training and torch.is_grad_enabled()):
            return crops.split(max(1, MAX_PIXELS_PER_PASS[crops.device.type] // crops.shape[1:4].numel()))
        if not self._compiled:  # ZeRO 3's workers must run the backbone equally often
            return [crops]
        whole, rest = divmod(len(crops), COMPILED_CHUNK)
        return crops.split([COMPILED_CHUNK] * whole + [1 << bit for bit in range(rest.bit_length()) if rest >> bit & 1])

    def _run_backbone(self, clips: Tensor) -> Tensor:
        """Return maps of (clips, times, rows, columns, width). Time is averaged here unless the head pools it."""
        maps = self._compiled(clips) if self._compiled and self.training else self.backbone(clips)
        return maps.float() if self._settings.temporal != "mean" else maps.mean(1, keepdim=True, dtype=torch.float32)

    def _pool_rois(self, maps: Tensor, rois: Tensor) -> Tensor:
        from torchvision.ops import roi_align  # here, so that commands that run no network do not wait for it

        planes = maps.permute(0, 1, 4, 2, 3).flatten(1, 2)
        pooled = roi_align(planes, rois, GRID_SIZE, 1 / self.backbone.stride, aligned=self._settings.roi_aligned)
        pooled = pooled.unflatten(1, (maps.shape[1], -1))
        return self._pool_space(pooled.permute(0, 1, 3, 4, 2), pooled.amax((3, 4)))

    def _pool_scene(self, maps: Tensor) -> Tensor:
        if self._settings.scene == "transformer":
            return functional.adaptive_avg_pool2d(maps.mean(1).permute(0, 3, 1, 2), GRID_SIZE).flatten(2).mT
        if self._settings.scene == "concat":
            return self._pool_space(maps)
        return maps[:, :0, 0, 0].clone()  # a view would keep the maps in memory

    def _pool_space(self, maps: Tensor, pooled: Tensor | None = None) -> Tensor:
        """Reduce maps to (n, times, `width`), by their mean unless it is `pooled` already, or to attention's tokens."""
        if self._settings.temporal == "attention":
            cells = functional.adaptive_avg_pool2d(maps.flatten(0, 1).permute(0, 3, 1, 2), TOKEN_GRID)
            return cells.flatten(2).mT.unflatten(0, maps.shape[:2]).flatten(1, 2)
        parts = [maps.mean((2, 3)) if pooled is None else pooled]
        if self._settings.centre:
            rows, columns = (slice(side // 3, side - side // 3) for side in maps.shape[2:4])
            parts.append(maps[:, :, rows, columns].mean((2, 3)))
        if self._settings.moments:
            parts += [_first_moment(maps.mean(2)), _first_moment(maps.mean(3))]
        return torch.cat(parts, dim=2)


def _first_moment(profile: Tensor) -> Tensor:
    """Average (n, times, cells, width) over its cells, each weighted by its position between -1 and 1."""
    cells = profile.shape[2]
    positions = (2 * torch.arange(cells, device=profile.device) + 1) / cells - 1
    return (profile * positions[:, None]).mean(2)
