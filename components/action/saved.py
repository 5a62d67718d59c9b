"""An action model on disk: safetensors weights, and a card that says how to use them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.torch import load_file
from torch import nn

from actorlab.components.action.batches import People
from actorlab.components.action.model import ActionSettings, ContextAwareRCNN
from actorlab.components.action.scoring import action_scores
from actorlab.components.data.prepared import Prepared
from actorlab.components.errors import UserError
from actorlab.components.hardware import Hardware
from actorlab.components.progress import progress_bar
from actorlab.components.section import Section
from actorlab.components.video.clips import ClipSettings
from actorlab.components.video.ingest import StoreSettings
from actorlab.components.weights import WEIGHTS, read_card, save_model

CARD = "model.json"


class ModelCard(Section):
    format_version: int = 1
    classes: tuple[str, ...]
    multi_label: bool
    store: StoreSettings
    clip: ClipSettings
    action: ActionSettings
    full_precision: bool  # or bf16, on hardware that has it
    training_videos: dict[str, str]

    def build(self, download: bool) -> ContextAwareRCNN:
        return ContextAwareRCNN(self.action, self.clip.frames, len(self.classes), download)

    def require_fair_test(self, prepared: Prepared, store: StoreSettings, split: str) -> None:
        """A model that is named by its folder may come from other data, or from another split of it."""
        if list(self.classes) != prepared.dataset.classes:
            raise UserError(f"The model knows {list(self.classes)}, but the dataset has {prepared.dataset.classes}.")
        if self.store != store:
            raise UserError(
                f"The model was trained on other pixels. Evaluate it with its store settings: {self.store}."
            )
        if split != "train" and (seen := prepared.identities(split).items() & self.training_videos.items()):
            raise UserError(
                f"The model was trained on {len(seen)} of the {split} videos, such as {min(seen)[0]}. "
                "Evaluate it with the `data` settings that it was trained with."
            )

    def save_with(self, network: nn.Module, folder: Path) -> None:
        save_model(network, self, CARD, folder)

    @classmethod
    def load(cls, folder: Path) -> "ModelCard":
        if not (folder / CARD).is_file() or not (folder / WEIGHTS).is_file():
            raise UserError(f"{folder} is not an action model: it lacks {CARD} or {WEIGHTS}.")
        return read_card(cls, folder / CARD)


def model_hash(folder: Path) -> str:
    """Names a model by its weights and its card."""
    return hashlib.sha256((folder / WEIGHTS).read_bytes() + (folder / CARD).read_bytes()).hexdigest()


@dataclass(frozen=True)
class ActionModel:
    card: ModelCard
    network: nn.Module
    hardware: Hardware

    @classmethod
    def load(cls, folder: Path) -> "ActionModel":
        card = ModelCard.load(folder)
        hardware = Hardware.find("fp32" if card.full_precision else "auto")
        network = card.build(download=False)
        network.load_state_dict(load_file(folder / WEIGHTS))
        return cls(card, network.to(hardware.device).eval(), hardware)

    def score(self, table: pd.DataFrame, entries: dict[str, Path], labelled: np.ndarray | None = None) -> np.ndarray:
        """(people, classes): the chance that each box is a person, who is doing each action."""
        if labelled is None:
            labelled = np.ones((len(table), len(self.card.classes)), bool)
        people = People(table, entries, self.card.clip, self.card.action.scene)
        with progress_bar("Scoring actions", len(table), "person") as bar:
            scores = action_scores(self.network, people, labelled, self.card.multi_label, self.hardware, bar.update)
        return scores * table.score.to_numpy(float)[:, None]
