"""An action model: an encoder of pixels, and a head that joins each actor with their context."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from actorlab.models.action.attention import linear
from actorlab.models.action.backbones.contract import Backbone
from actorlab.models.action.batches import Batch, Features
from actorlab.models.action.context import BankReading, SceneAttention
from actorlab.models.action.dropout import SeededDropout, number_dropouts
from actorlab.models.action.encoder import Encoder
from actorlab.models.action.interaction import Interaction
from actorlab.models.action.settings import ActionSettings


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

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits of (people, outputs), and each actor's feature before any context: what a bank or memory keeps."""
        features, seating = self.encode(batch), batch.seating
        actors = joined = self.over_time(features.actors)
        if self.interaction:
            joined = actors + self.interaction(actors, batch.memory, seating)
        if self._joins_scene:
            # Unlike indexing, index_select sums its gradient in a fixed order on the CPU.
            joined = torch.cat([joined, self.over_time(features.scenes).index_select(0, seating.clips)], dim=1)
        elif self.scene:
            joined = torch.cat([joined, self.scene(actors, features.scenes.float(), seating)], dim=1)
        if self.bank:
            joined = torch.cat([joined, self.bank(joined, batch.bank, seating)], dim=1)
        for layer in self.hidden:
            joined = layer(joined).relu()
        with torch.autocast(joined.device.type, enabled=False):  # in bf16, many scores would tie
            return self.classifier(self.dropout(joined.float(), seating.person_seeds)), actors.detach()

    def encode(self, batch: Batch) -> Features:
        inputs = batch.inputs
        return inputs if isinstance(inputs, Features) else self.encoder(inputs, batch.seating.clips.shape[0])

    def over_time(self, features: Tensor) -> Tensor:
        return self.standardiser(self.motion(features.float()) if self.motion else features[:, 0].float())
