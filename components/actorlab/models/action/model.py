"""An action model on disk: safetensors weights, its card and, if it has a bank, the model that fills that."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from actorlab.core.atomic import scratch_folder
from actorlab.core.executor import Executor
from actorlab.core.paths import StoragePath, prefetch_to_cache
from actorlab.core.progress import progress_bar
from actorlab.models.action.batches import (
    ActionBatch,
    ActorIndex,
    ClipSample,
    EncodedFeatures,
    InputReader,
    KeyframeIndex,
    PixelReader,
)
from actorlab.models.action.card import MODEL_CARD_FILE, ModelCard, flipped_class_indices
from actorlab.models.action.feature_bank import (
    FeatureBank,
    StoredFeatureBank,
    Windows,
    gathered,
    select_bank_boxes,
    sort_detections,
)
from actorlab.models.action.feature_cache import FeatureReader
from actorlab.models.action.heads.context import BankSettings
from actorlab.models.action.network import ActionNetwork
from actorlab.models.weights import WEIGHTS_FILE, StateDict, read_weights
from actorlab.training.hardware import Hardware
from actorlab.video.clips import Cropper, ViewSpec
from actorlab.video.store import entry_files

FIRST_STAGE_DIR = "first-stage"
PEOPLE_PER_JOB, FEWEST_JOBS = 256, 8


def model_hash(folder: Path) -> str:
    """Names a model by its weights and its card."""
    return hashlib.sha256((folder / WEIGHTS_FILE).read_bytes() + (folder / MODEL_CARD_FILE).read_bytes()).hexdigest()


def has_custom_code(folder: Path) -> bool:
    if not (folder / MODEL_CARD_FILE).exists():
        return False
    return ModelCard.load(folder).action.backbone.kind == "custom" or has_custom_code(folder / FIRST_STAGE_DIR)


def copy_model(source: Path, destination: Path) -> None:
    destination.mkdir(exist_ok=True)
    for name in (MODEL_CARD_FILE, WEIGHTS_FILE):
        shutil.copyfile(source / name, destination / name)
    if (source / FIRST_STAGE_DIR).exists():
        copy_model(source / FIRST_STAGE_DIR, destination / FIRST_STAGE_DIR)


@dataclass(frozen=True)
class ActionModel:
    card: ModelCard
    network: ActionNetwork
    hardware: Hardware
    first_stage: ActionModel | None = None

    @classmethod
    def load(cls, folder: Path) -> ActionModel:
        card = ModelCard.load(folder)
        return cls.of(card, read_weights(folder), cls.load(folder / FIRST_STAGE_DIR) if card.action.has_bank else None)

    @classmethod
    def of(cls, card: ModelCard, weights: StateDict, first_stage: ActionModel | None = None) -> ActionModel:
        network, hardware = card.build(), card.hardware()
        network.load_state_dict(weights)
        return cls(card, network.to(hardware.device).eval(), hardware, first_stage)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process builds it anew, on the device that it has."""
        weights = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        return ActionModel.of, (self.card, weights, self.first_stage)

    def probabilities(
        self,
        table: pd.DataFrame,
        entries: Mapping[str, StoragePath],
        labelled: np.ndarray | None = None,
        cache_dir: StoragePath | None = None,
        spread: Executor = map,
    ) -> np.ndarray:
        """(people, classes): the chance that each is doing each action. They are each other's context.

        Features that another model could use again stay in the folder `cache_dir`, if there is one.
        """
        card, looks = self.card, self.card.clip.test_views()
        if labelled is None:
            labelled = np.ones((len(table), len(card.classes)), bool)
        ranked = sort_detections(table.reset_index(drop=True))
        features = self._features(ranked, entries, cache_dir, spread) if cache_dir and card.action.frozen else None
        chances = np.empty(labelled.shape)
        with (
            self._bank(ranked, entries, cache_dir, spread) as bank,
            progress_bar("Scoring actions", len(table) * len(looks), "person") as bar,
        ):
            if features:  # only the head is left to run, which is not worth a worker
                scorer = Scorer(card, self.network, self.hardware, features, bank)
                chances[ranked.index] = scorer.probabilities(labelled[ranked.index], looks, bar.update)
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
        entries: Mapping[str, StoragePath],
        settings: BankSettings,
        cache_dir: StoragePath,
        spread: Executor = map,
    ) -> None:
        """Of this model's actor features."""
        people = select_bank_boxes(proposals, settings)
        reader, look = self._features(people, entries, cache_dir, spread, looks=1), self.card.clip.test_views()[0]
        keyframes = reader.keyframes
        clips = (reader.read([ClipSample(n, keyframes.rows_of(n), look)]).actors for n in range(len(keyframes.counts)))
        features = (self.network.pool_time_axis(actors.to(self.hardware.device)).cpu().numpy() for actors in clips)
        StoredFeatureBank.write(folder, people, features, self.network.actor_width)

    def _features(
        self,
        table: pd.DataFrame,
        entries: Mapping[str, StoragePath],
        cache_dir: StoragePath,
        spread: Executor = map,
        looks: int | None = None,
    ) -> FeatureReader:
        pixels, chosen = (
            PixelReader(KeyframeIndex(table), entries, self.card.input_spec),
            self.card.clip.test_views()[:looks],
        )
        reader = FeatureReader(pixels, lambda *keyframe: chosen, self.card, self.network, cache_dir, spread)
        prefetch_to_cache(file for video in range(len(pixels.entries)) for file in reader.files_of(video))
        return reader

    @contextmanager
    def _bank(
        self, people: pd.DataFrame, entries: Mapping[str, StoragePath], cache_dir: StoragePath | None, spread: Executor
    ) -> Iterator[FeatureBank | None]:
        if self.first_stage is None:
            yield None
            return
        with scratch_folder() as scratch:
            self.first_stage.write_bank(
                scratch, people, entries, self.card.action.bank, cache_dir or scratch, spread if cache_dir else map
            )
            yield FeatureBank.of_folder(scratch, self.card.action.bank)


class _Lot(NamedTuple):
    """The people of a few whole videos. Their index is their rows in the full table."""

    people: pd.DataFrame
    entries: dict[str, StoragePath]
    labelled: np.ndarray


def _in_lots(people: pd.DataFrame, entries: Mapping[str, StoragePath], labelled: np.ndarray) -> list[_Lot]:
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
    bank: FeatureBank | None

    def size(self, lot: _Lot) -> int:
        return len(lot.people)

    def reads(self, lot: _Lot) -> list[StoragePath]:
        return [file for entry in lot.entries.values() for file in entry_files(entry)]

    def __call__(self, lot: _Lot) -> tuple[pd.Index, np.ndarray]:
        model, card = self.model, self.model.card
        reader = PixelReader(KeyframeIndex(lot.people), lot.entries, card.input_spec)
        scorer = Scorer(card, model.network, model.hardware, reader, self.bank)
        return lot.people.index, scorer.probabilities(lot.labelled, card.clip.test_views())


# JOINED: Running a model over people, for validation, evaluation and prediction alike.

Loaded = tuple[np.ndarray, ActionBatch]  # the numbers of its keyframes


@dataclass(frozen=True)
class Scorer:
    card: ModelCard
    network: ActionNetwork
    hardware: Hardware
    reader: InputReader
    bank: FeatureBank | None = None
    share: tuple[int, int] = (0, 1)  # this worker's number, and how many there are; the others' people get 0

    def probabilities(
        self, labelled: np.ndarray, looks: list[ViewSpec], on_progress: Callable[[int], object] = lambda people: None
    ) -> np.ndarray:
        """(people, classes), averaged over the looks. It is 0 where `labelled`, of that shape, is False."""
        card, total = self.card, np.zeros(labelled.shape)
        known = torch.from_numpy(card.with_background(labelled, True))
        for look in looks:
            logits, mine = torch.zeros(known.shape), torch.zeros(len(known), 1, dtype=torch.bool)
            for rows, part in self._logits(look):
                logits[rows], mine[rows] = part, True
                on_progress(len(rows))
            if look.flip:
                logits[:, : len(card.classes)] = logits[:, flipped_class_indices(list(card.classes), card.clip)]
            total += card.objective.probabilities(logits, known & mine)[:, : len(card.classes)].numpy()
        return total / len(looks)

    @torch.no_grad()
    def _logits(self, look: ViewSpec) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        keyframes, remembers = self.reader.keyframes, self.card.action.interaction.has_memory
        mine = slice(self.share[0], None, self.share[1])
        if remembers:
            runs = [keyframes.of_video(video) for video in range(len(keyframes.videos))[mine]]
        else:
            runs = [np.arange(len(keyframes.counts))[mine]]
        batches = [batch for run in runs for batch in keyframes.in_batches(run)]
        loaded = zip(batches, self.hardware.prefetch(partial(self._read, look), batches), strict=True)
        for numbers, batch in self._with_memory(loaded) if remembers else loaded:
            if self.bank:
                batch = batch._replace(bank=self.bank.read(keyframes, numbers))
            with self.hardware.autocast():
                logits, _ = self.network(batch.to(self.hardware.device))
            yield np.concatenate([keyframes.rows_of(number) for number in numbers]), logits.cpu()

    def _with_memory(self, loaded: Iterable[Loaded]) -> Iterator[Loaded]:
        """The first of two passes: a whole video is encoded before the head sees any of it."""
        keyframes, settings = self.reader.keyframes, self.card.action.interaction
        windows = Windows(keyframes, settings.people)
        for _, video in groupby(loaded, lambda one: keyframes.video_of[one[0][0]]):
            encoded, remembered = [], []
            for numbers, batch in video:
                with self.hardware.autocast():
                    features = self.network.encode(batch.to(self.hardware.device))
                remembered.append(
                    self.network.pool_time_axis(features.actors).cpu()[batch.seating.seats < settings.people]
                )
                encoded.append((numbers, ActionBatch(EncodedFeatures(*(one.cpu() for one in features)), batch.seating)))
            table, first_row = torch.cat(remembered).numpy(), windows.starts[encoded[0][0][0]]
            for numbers, batch in encoded:
                rows = windows.around(keyframes, numbers, 2 * settings.reach + 1) - first_row
                yield numbers, batch._replace(memory=torch.from_numpy(gathered(table, rows)))

    def _read(self, look: ViewSpec, numbers: np.ndarray, cropper: Cropper) -> ActionBatch:
        picks = [ClipSample(number, self.reader.keyframes.rows_of(number), look) for number in numbers]
        return ActionBatch(self.reader.read(picks, cropper), ActorIndex.of(picks))
