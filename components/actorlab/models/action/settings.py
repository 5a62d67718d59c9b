"""Which parts an action model is composed of."""

from typing import Literal, Self

from pydantic import Field, model_validator

from actorlab.core.section import Section
from actorlab.models.action.backbones.contract import BackboneSettings
from actorlab.models.action.context import BankSettings
from actorlab.models.action.interaction import InteractionSettings


class ActionSettings(Section):
    start_from: str | None = Field(None, description="Released weights by URL or file, a model's folder, or `models:/`")
    backbone: BackboneSettings = BackboneSettings()
    actor: Literal["crop", "roi"] = Field("crop", description="Each person's own crop, or RoIAlign on the whole clip")
    roi_aligned: bool = Field(True, description="RoIAlign's half-pixel correction; most released weights lack it")
    centre: bool = Field(False, description="Also pool the middle third, where the person is, on its own")
    temporal: Literal["mean", "motion"] = Field("mean", description="`motion` adds a small head over the frames")
    standardise: bool = Field(False, description="With a frozen backbone: give each feature mean 0 and deviation 1")
    scene: Literal["none", "concat", "transformer"] = Field("concat", description="`none`, `concat` or `transformer`")
    bank: BankSettings = BankSettings()
    interaction: InteractionSettings = InteractionSettings()
    hidden: tuple[int, ...] = Field((), description="Widths of ReLU layers before the classifier")
    dropout: float = Field(0.3, ge=0, lt=1, description="Before the classifier")
    exclusive: tuple[str, ...] = Field((), description="Classes that share a softmax, such as AVA's poses")
    loss: Literal["plain", "focal"] = Field("plain", description="Cross-entropy, or AIA's focal losses")
    backbone_lr: float = Field(0.1, gt=0, description="The backbone's share of train.lr")
    max_people: int = Field(16, ge=1, description="A training clip uses at most this many, drawn anew each time")

    @model_validator(mode="after")
    def _only_fixed_features_have_fixed_statistics(self) -> Self:
        if self.standardise and not self.frozen:
            raise ValueError("standardise needs `backbone.frozen_stages: all`")
        return self

    @property
    def has_bank(self) -> bool:
        return self.bank.block != "none"

    @property
    def looks_at_other_seconds(self) -> bool:
        return self.has_bank or self.interaction.remembers

    @property
    def frozen(self) -> bool:
        return self.backbone.frozen_stages == "all"
