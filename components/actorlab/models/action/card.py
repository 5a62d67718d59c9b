"""What an action model says about itself."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from actorlab.core.errors import UserError
from actorlab.core.hardware import Hardware
from actorlab.core.section import Section
from actorlab.data.prepared import Prepared
from actorlab.models.action.backbones.building import build_backbone
from actorlab.models.action.backbones.contract import Blueprint
from actorlab.models.action.batches import Sight
from actorlab.models.action.losses import Objective
from actorlab.models.action.model import ActionNetwork
from actorlab.models.action.settings import ActionSettings
from actorlab.models.weights import WEIGHTS, read_card
from actorlab.video.clips import ClipSettings
from actorlab.video.ingest import StoreSettings

CARD = "model.json"


class ModelCard(Section):
    format_version: int = 1
    classes: tuple[str, ...]
    multi_label: bool = True
    background: bool = False  # a single-label model's extra output, for someone who does none of its actions
    store: StoreSettings | None = None  # None if the weights were imported
    clip: ClipSettings
    action: ActionSettings
    blueprint: Blueprint = Blueprint()
    bank_width: int = 0
    bank_model: str | None = None  # the hash of the first-stage model that it carries
    full_precision: bool = False  # or bf16, on hardware that has it
    training_videos: tuple[str, ...] = ()  # their identities, with those of the model that it started from
    final: bool = False  # trained on the validation videos too

    @classmethod
    def load(cls, folder: Path) -> ModelCard:
        if not (folder / CARD).is_file() or not (folder / WEIGHTS).is_file():
            raise UserError(f"{folder} is not an action model: it lacks {CARD} or {WEIGHTS}.")
        return read_card(cls, folder / CARD)

    def build(self, root: Path | None = None) -> ActionNetwork:
        """With `root`, the backbone gets its pretrained weights, from there or from the hub."""
        backbone = build_backbone(self.action.backbone, self.blueprint, self.clip.frames, root)
        return ActionNetwork(self.action, backbone, len(self.classes) + self.background, self.bank_width)

    def hardware(self, loaders: int | None = None) -> Hardware:
        return Hardware.find("fp32" if self.full_precision else "auto", loaders)

    @property
    def sight(self) -> Sight:
        own_slow_frames = self.blueprint.alpha if self.blueprint.own_slow_frames else 0
        return Sight(self.clip, self.action.actor == "roi", self.action.scene != "none", own_slow_frames)

    @property
    def objective(self) -> Objective:
        if unknown := [name for name in self.action.exclusive if name not in self.classes]:
            raise UserError(f"action.exclusive names {unknown}, but the classes are {list(self.classes)}.")
        outputs = range(len(self.classes) + self.background)
        exclusive = [n for n in outputs if not self.multi_label or self.classes[n] in self.action.exclusive]
        return Objective(tuple(exclusive), tuple(n for n in outputs if n not in exclusive), self.action.loss == "focal")

    def with_background(self, matrix: np.ndarray, column: ArrayLike) -> np.ndarray:
        """From a column for each class to one for each output."""
        return np.column_stack([matrix, np.broadcast_to(column, len(matrix))]) if self.background else matrix

    def require_fair_test(self, prepared: Prepared, store: StoreSettings, split: str) -> None:
        """A model that is named by its folder may come from other data, or from another split of it."""
        if self.store not in (store, None):
            raise UserError(
                f"The model was trained on other pixels. Evaluate it with its store settings: {self.store}."
            )
        prepared.require_unseen(self.training_videos, split, "The model")

    def require_context(self, sparse: bool, fix: str) -> None:
        if sparse and self.action.looks_at_other_seconds:
            raise UserError(f"This model reads the people of neighbouring seconds, so {fix}.")
