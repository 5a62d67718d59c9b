"""An action model on disk: safetensors weights, its card and, if it has a bank, the model that fills that."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from actorlab.components.action.bank import Bank, StoredBank, bank_people
from actorlab.components.action.batches import Keyframes, Pick, PixelReader, Reader
from actorlab.components.action.card import CARD, ModelCard
from actorlab.components.action.context import BankSettings
from actorlab.components.action.features import FeatureReader, Spread
from actorlab.components.action.model import ActionNetwork
from actorlab.components.action.scoring import Scorer
from actorlab.components.action.windows import best_first
from actorlab.components.hardware import Hardware
from actorlab.components.progress import progress_bar
from actorlab.components.weights import WEIGHTS, read_weights

FIRST_STAGE = "first-stage"


def model_hash(folder: Path) -> str:
    """Names a model by its weights and its card."""
    return hashlib.sha256((folder / WEIGHTS).read_bytes() + (folder / CARD).read_bytes()).hexdigest()


def runs_own_code(folder: Path) -> bool:
    if not (folder / CARD).exists():
        return False
    return ModelCard.load(folder).action.backbone.kind == "custom" or runs_own_code(folder / FIRST_STAGE)


def copy_model(source: Path, destination: Path) -> None:
    destination.mkdir(exist_ok=True)
    for name in (CARD, WEIGHTS):
        shutil.copyfile(source / name, destination / name)
    if (source / FIRST_STAGE).exists():
        copy_model(source / FIRST_STAGE, destination / FIRST_STAGE)


@dataclass(frozen=True)
class ActionModel:
    card: ModelCard
    network: ActionNetwork
    hardware: Hardware
    first_stage: "ActionModel | None" = None

    @classmethod
    def load(cls, folder: Path) -> "ActionModel":
        card = ModelCard.load(folder)
        network, hardware = card.build(), card.hardware()
        network.load_state_dict(read_weights(folder))
        first_stage = cls.load(folder / FIRST_STAGE) if card.action.has_bank else None
        return cls(card, network.to(hardware.device).eval(), hardware, first_stage)

    def chances(
        self,
        table: pd.DataFrame,
        entries: Mapping[str, Path],
        labelled: np.ndarray | None = None,
        kept: Path | None = None,
        spread: Spread = map,
    ) -> np.ndarray:
        """(people, classes): the chance that each is doing each action. They are each other's context.

        Features that another model could use again stay in the folder `kept`, if there is one.
        """
        card, looks = self.card, self.card.clip.test_looks()
        if labelled is None:
            labelled = np.ones((len(table), len(card.classes)), bool)
        ranked = best_first(table.reset_index(drop=True))
        reader: Reader = PixelReader(Keyframes(ranked), entries, card.sight)
        if kept and card.action.frozen:
            reader = self._features(ranked, entries, kept, spread)
        chances = np.empty(labelled.shape)
        with (
            self._bank(ranked, entries, kept, spread) as bank,
            progress_bar("Scoring actions", len(table) * len(looks), "person") as bar,
        ):
            scorer = Scorer(card, self.network, self.hardware, reader, bank)
            chances[ranked.index] = scorer.chances(labelled[ranked.index], looks, bar.update)
        return chances

    @torch.no_grad()
    def write_bank(
        self,
        folder: Path,
        proposals: pd.DataFrame,
        entries: Mapping[str, Path],
        settings: BankSettings,
        kept: Path,
        spread: Spread = map,
    ) -> None:
        """Of this model's actor features."""
        people = bank_people(proposals, settings)
        reader, look = self._features(people, entries, kept, spread, looks=1), self.card.clip.test_looks()[0]
        keyframes = reader.keyframes
        clips = (reader.read([Pick(n, keyframes.rows_of(n), look)]).actors for n in range(len(keyframes.counts)))
        features = (self.network.over_time(actors.to(self.hardware.device)).cpu().numpy() for actors in clips)
        StoredBank.write(folder, people, features, self.network.actor_width)

    def _features(
        self,
        table: pd.DataFrame,
        entries: Mapping[str, Path],
        kept: Path,
        spread: Spread = map,
        looks: int | None = None,
    ) -> FeatureReader:
        pixels, chosen = PixelReader(Keyframes(table), entries, self.card.sight), self.card.clip.test_looks()[:looks]
        return FeatureReader(pixels, lambda *keyframe: chosen, self.card, self.network, kept, spread)

    @contextmanager
    def _bank(
        self, people: pd.DataFrame, entries: Mapping[str, Path], kept: Path | None, spread: Spread
    ) -> Iterator[Bank | None]:
        if self.first_stage is None:
            yield None
            return
        with tempfile.TemporaryDirectory() as scratch:
            self.first_stage.write_bank(
                Path(scratch), people, entries, self.card.action.bank, kept or Path(scratch), spread
            )
            yield StoredBank(Path(scratch), self.card.action.bank)
