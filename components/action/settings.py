"""Which parts an action model is composed of."""

from typing import Literal

from pydantic import Field

from actorlab.components.action.backbones.contract import BackboneSettings
from actorlab.components.action.context import BankSettings
from actorlab.components.action.encoder import Scene
from actorlab.components.action.interaction import InteractionSettings
from actorlab.components.section import Section


class ActionSettings(Section):
    start_from: str | None = Field(None, description="Released weights by URL or file, a model's folder, or `models:/`")
    backbone: BackboneSettings = BackboneSettings()
    actor: Literal["crop", "roi"] = Field("crop", description="Each person's own crop, or RoIAlign on the whole clip")
    roi_aligned: bool = Field(True, description="RoIAlign's half-pixel correction; most released weights lack it")
    temporal: Literal["mean", "motion"] = Field("mean", description="`motion` adds a small head over the frames")
    scene: Scene = Field("concat", description="`none`, `concat` or `transformer`")
    bank: BankSettings = BankSettings()
    interaction: InteractionSettings = InteractionSettings()
    hidden: tuple[int, ...] = Field((), description="Widths of ReLU layers before the classifier")
    dropout: float = Field(0.3, ge=0, lt=1, description="Before the classifier")
    exclusive: tuple[str, ...] = Field((), description="Classes that share a softmax, such as AVA's poses")
    loss: Literal["plain", "focal"] = Field("plain", description="Cross-entropy, or AIA's focal losses")
    backbone_lr: float = Field(0.1, gt=0, description="The backbone's share of train.lr")
    max_people: int = Field(16, ge=1, description="A training clip uses at most this many, drawn anew each time")

    @property
    def has_bank(self) -> bool:
        return self.bank.block != "none"

    @property
    def looks_at_other_seconds(self) -> bool:
        return self.has_bank or self.interaction.remembers

    @property
    def frozen(self) -> bool:
        return self.backbone.frozen_stages == "all"
