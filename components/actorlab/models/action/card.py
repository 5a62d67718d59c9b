"""The model card, which describes an action model completely enough to rebuild and run it."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from actorlab.core.artifacts import read_card
from actorlab.core.errors import UserError
from actorlab.core.section import Section
from actorlab.data.dataset import PreparedDataset
from actorlab.models.action.backbones.base import BackboneSpec
from actorlab.models.action.backbones.build import build_backbone
from actorlab.models.action.batches import InputSpec
from actorlab.models.action.heads.losses import ActionObjective
from actorlab.models.action.heads.zero_shot import ZeroShotCard, ZeroShotHead
from actorlab.models.action.network import ActionNetwork, ActionSettings
from actorlab.models.weights import WEIGHTS_FILE
from actorlab.training.hardware import Hardware
from actorlab.video.clips import ClipSettings
from actorlab.video.store import StoreSettings

MODEL_CARD_FILE = "model.json"


class ModelCard(Section):
    """An action model's classes, preprocessing, architecture and training videos, as stored in `model.json`."""

    added_later = ("zero_shot",)

    format_version: int = 1
    classes: tuple[str, ...]
    multi_label: bool = True
    background: bool = False  # a single-label model's extra output, for someone who does none of its actions
    store: StoreSettings | None = None  # None if the weights were imported
    clip: ClipSettings
    action: ActionSettings
    blueprint: BackboneSpec = BackboneSpec()  # stored cards have it under this name
    bank_width: int = 0  # of the features in its bank
    bank_model: str | None = None  # the hash of the first-stage model that fills its bank
    full_precision: bool = False  # if false, it runs in bf16 on hardware that has it
    training_videos: tuple[str, ...] = ()  # their identities, including those of the model that it started from
    final: bool = False  # trained on the validation videos too
    zero_shot: ZeroShotCard | None = None

    @classmethod
    def load(cls, folder: Path) -> ModelCard:
        """Read the card in a model folder."""
        if not (folder / MODEL_CARD_FILE).is_file() or not (folder / WEIGHTS_FILE).is_file():
            raise UserError(f"{folder} is not an action model: it lacks {MODEL_CARD_FILE} or {WEIGHTS_FILE}.")
        return read_card(cls, folder / MODEL_CARD_FILE)

    def build(self, root: Path | None = None) -> ActionNetwork:
        """Build the network. With `root`, the backbone gets its pretrained weights, from there or from the hub."""
        backbone = build_backbone(self.action.backbone, self.blueprint, self.clip.frames, root)
        zero_shot = ZeroShotHead(self.zero_shot, self.outputs, backbone.width) if self.zero_shot else None
        return ActionNetwork(self.action, backbone, len(self.outputs), self.bank_width, zero_shot)

    def hardware(self, loaders: int | None = None) -> Hardware:
        """Detect the device to run on, with the model's precision."""
        return Hardware.detect("fp32" if self.full_precision else "auto", loaders)

    @property
    def outputs(self) -> list[str | None]:
        """The names of the network's outputs, with None for the background."""
        return [*self.classes, *[None] * self.background]

    @property
    def untrained_classes(self) -> tuple[str, ...]:
        """The classes that are scored from their descriptions alone."""
        return self.zero_shot.untrained if self.zero_shot else ()

    @property
    def input_spec(self) -> InputSpec:
        """The form in which the network takes a clip."""
        own_slow_frames = self.blueprint.alpha if self.blueprint.own_slow_frames else 0
        return InputSpec(self.clip, self.action.actor == "roi", self.action.scene != "none", own_slow_frames)

    @property
    def objective(self) -> ActionObjective:
        """The loss and activation of the network's outputs."""
        if unknown := [name for name in self.action.exclusive if name not in self.classes]:
            raise UserError(f"action.exclusive names {unknown}, but the classes are {list(self.classes)}.")
        rivals = [n for n, name in enumerate(self.outputs) if not self.multi_label or name in self.action.exclusive]
        zero_shot = tuple(n for n in rivals if self.outputs[n] in self.untrained_classes)
        exclusive = tuple(n for n in rivals if n not in zero_shot)
        independent = tuple(n for n in range(len(self.outputs)) if n not in exclusive)
        return ActionObjective(exclusive, independent, self.action.loss == "focal", zero_shot)

    def with_background(self, matrix: np.ndarray, column: ArrayLike) -> np.ndarray:
        """Extend (people, classes) to (people, outputs), by adding `column` if there is a background output."""
        return np.column_stack([matrix, np.broadcast_to(column, len(matrix))]) if self.background else matrix

    def require_valid_evaluation(self, prepared: PreparedDataset, store: StoreSettings, split: str) -> None:
        """Refuse to evaluate with other store settings, or on videos that the model was trained on.

        A model that is named by its folder may come from other data, or from another split of the same data.
        """
        if self.store not in (store, None):
            raise UserError(f"The model was trained with other store settings. Evaluate it with those: {self.store}.")
        prepared.require_unseen(self.training_videos, split, "The model")

    def require_dense_keyframes(self, sparse: bool, fix: str) -> None:
        """Refuse `sparse` keyframes if the model reads neighbouring seconds. `fix` ends the error message."""
        if sparse and self.action.uses_temporal_context:
            raise UserError(f"This model reads the people of neighbouring seconds, so {fix}.")


def flipped_class_indices(classes: list[str], clip: ClipSettings) -> np.ndarray:
    """Return, for each class, the index of the class that it becomes when the clip is flipped horizontally."""
    named = [name for pair in clip.flip_swaps for name in set(pair)]
    if unknown := [name for name in named if name not in classes]:
        raise UserError(f"clip.flip_swaps names {unknown}, but the dataset's classes are {classes}.")
    if len(set(named)) < len(named):
        raise UserError("clip.flip_swaps puts one class in two pairs. Name each class in one pair at most.")
    sided = [name for name in classes if name not in named and _names_a_side(name)]
    if (clip.flip or clip.test_flip) and sided:
        raise UserError(
            f"Clips are mirrored, which would mislabel {sided}. Pair each with its mirror image in "
            "clip.flip_swaps (with itself, if a mirror does not change it), or set clip.flip to false."
        )
    swaps = dict(clip.flip_swaps) | {right: left for left, right in clip.flip_swaps}
    return np.array([classes.index(swaps.get(name, name)) for name in classes])


def _names_a_side(name: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return not {"left", "right"}.isdisjoint(word.lower() for word in words)
