"""An action model on disk: safetensors weights, its card and, if it has a bank, the model that fills that."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from actorlab.core.atomic import scratch_folder
from actorlab.core.hardware import Hardware
from actorlab.core.places import Place, fetch_ahead
from actorlab.core.progress import progress_bar
from actorlab.core.spread import Spread
from actorlab.models.action.bank import Bank, StoredBank, bank_people
from actorlab.models.action.batches import Keyframes, Pick, PixelReader
from actorlab.models.action.card import CARD, ModelCard
from actorlab.models.action.context import BankSettings
from actorlab.models.action.features import FeatureReader
from actorlab.models.action.model import ActionNetwork
from actorlab.models.action.scoring import Scorer
from actorlab.models.action.windows import best_first
from actorlab.models.weights import WEIGHTS, Tensors, read_weights
from actorlab.video.layout import files_of

FIRST_STAGE = "first-stage"
PEOPLE_PER_JOB, FEWEST_JOBS = 256, 8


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
    first_stage: ActionModel | None = None

    @classmethod
    def load(cls, folder: Path) -> ActionModel:
        card = ModelCard.load(folder)
        return cls.of(card, read_weights(folder), cls.load(folder / FIRST_STAGE) if card.action.has_bank else None)

    @classmethod
    def of(cls, card: ModelCard, weights: Tensors, first_stage: ActionModel | None = None) -> ActionModel:
        network, hardware = card.build(), card.hardware()
        network.load_state_dict(weights)
        return cls(card, network.to(hardware.device).eval(), hardware, first_stage)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process builds it anew, on the device that it has."""
        weights = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        return ActionModel.of, (self.card, weights, self.first_stage)

    def chances(
        self,
        table: pd.DataFrame,
        entries: Mapping[str, Place],
        labelled: np.ndarray | None = None,
        kept: Place | None = None,
        spread: Spread = map,
    ) -> np.ndarray:
        """(people, classes): the chance that each is doing each action. They are each other's context.

        Features that another model could use again stay in the folder `kept`, if there is one.
        """
        card, looks = self.card, self.card.clip.test_looks()
        if labelled is None:
            labelled = np.ones((len(table), len(card.classes)), bool)
        ranked = best_first(table.reset_index(drop=True))
        features = self._features(ranked, entries, kept, spread) if kept and card.action.frozen else None
        chances = np.empty(labelled.shape)
        with (
            self._bank(ranked, entries, kept, spread) as bank,
            progress_bar("Scoring actions", len(table) * len(looks), "person") as bar,
        ):
            if features:  # only the head is left to run, which is not worth a worker
                scorer = Scorer(card, self.network, self.hardware, features, bank)
                chances[ranked.index] = scorer.chances(labelled[ranked.index], looks, bar.update)
            else:
                for rows, part in spread(_Scoring(self, bank), _in_lots(ranked, entries, labelled)):
                    chances[rows] = part
                    bar.update(len(rows) * len(looks))
        return chances

    @torch.no_grad()
    def write_bank(
        self,
        folder: Path,
        proposals: pd.DataFrame,
        entries: Mapping[str, Place],
        settings: BankSettings,
        kept: Place,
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
        entries: Mapping[str, Place],
        kept: Place,
        spread: Spread = map,
        looks: int | None = None,
    ) -> FeatureReader:
        pixels, chosen = PixelReader(Keyframes(table), entries, self.card.sight), self.card.clip.test_looks()[:looks]
        reader = FeatureReader(pixels, lambda *keyframe: chosen, self.card, self.network, kept, spread)
        fetch_ahead(file for video in range(len(pixels.entries)) for file in reader.files_of(video))
        return reader

    @contextmanager
    def _bank(
        self, people: pd.DataFrame, entries: Mapping[str, Place], kept: Place | None, spread: Spread
    ) -> Iterator[Bank | None]:
        if self.first_stage is None:
            yield None
            return
        with scratch_folder() as scratch:
            self.first_stage.write_bank(
                scratch, people, entries, self.card.action.bank, kept or scratch, spread if kept else map
            )
            yield Bank.of_folder(scratch, self.card.action.bank)


class _Lot(NamedTuple):
    """The people of a few whole videos. Their index is their rows in the full table."""

    people: pd.DataFrame
    entries: dict[str, Place]
    labelled: np.ndarray


def _in_lots(people: pd.DataFrame, entries: Mapping[str, Place], labelled: np.ndarray) -> list[_Lot]:
    """They follow from the people alone, so the batches, and the scores, are the same with any number of workers."""
    counts, size = people.groupby("video").size(), max(1, min(PEOPLE_PER_JOB, len(people) // FEWEST_JOBS))
    lot_of = (counts.cumsum() - counts) // size
    return [
        _Lot(lot, {video: entries[video] for video in lot.video.unique()}, labelled[lot.index])
        for _, lot in people.groupby(people.video.map(lot_of))
    ]


@dataclass(frozen=True)
class _Scoring:
    model: ActionModel
    bank: Bank | None

    def size(self, lot: _Lot) -> int:
        return len(lot.people)

    def reads(self, lot: _Lot) -> list[Place]:
        return [file for entry in lot.entries.values() for file in files_of(entry)]

    def __call__(self, lot: _Lot) -> tuple[pd.Index, np.ndarray]:
        model, card = self.model, self.model.card
        reader = PixelReader(Keyframes(lot.people), lot.entries, card.sight)
        scorer = Scorer(card, model.network, model.hardware, reader, self.bank)
        return lot.people.index, scorer.chances(lot.labelled, card.clip.test_looks())
