"""Loading a trained action model, and running it on people's boxes.

A model folder holds safetensors weights, the card and, if the model reads a bank, the first-stage model that fills it.
"""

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
from actorlab.core.errors import UserError
from actorlab.core.executor import Executor
from actorlab.core.paths import StoragePath, prefetch_to_cache
from actorlab.core.progress import progress_bar
from actorlab.models.action.batches import ActionBatch, ActorIndex, InputReader, KeyframeIndex, PixelReader
from actorlab.models.action.card import MODEL_CARD_FILE, ModelCard, flipped_class_indices
from actorlab.models.action.feature_bank import (
    FeatureBank,
    StoredFeatureBank,
    WindowIndex,
    gather_rows,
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
PEOPLE_PER_JOB, MIN_JOBS = 256, 8

_NumberedBatch = tuple[np.ndarray, ActionBatch]  # the numbers of some keyframes, and their batch


@dataclass(frozen=True)
class ActionModel:
    """A trained action network on its device, with its card."""

    card: ModelCard
    network: ActionNetwork
    hardware: Hardware
    first_stage: ActionModel | None = None  # the model that fills its bank

    @classmethod
    def load(cls, folder: Path) -> ActionModel:
        """Load a model folder."""
        card = ModelCard.load(folder)
        return cls.of(card, read_weights(folder), cls.load(folder / FIRST_STAGE_DIR) if card.action.has_bank else None)

    @classmethod
    def of(cls, card: ModelCard, weights: StateDict, first_stage: ActionModel | None = None) -> ActionModel:
        """Build a model from its card and state dict, on the device that this process has."""
        network, hardware = card.build(), card.hardware()
        network.load_state_dict(weights)
        return cls(card, network.to(hardware.device).eval(), hardware, first_stage)

    def __reduce__(self) -> tuple[Any, ...]:
        """Let another process rebuild the model on its own device."""
        weights = {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}
        return ActionModel.of, (self.card, weights, self.first_stage)

    def probabilities(
        self,
        table: pd.DataFrame,
        entries: Mapping[str, StoragePath],
        labelled: np.ndarray | None = None,
        cache_dir: StoragePath | None = None,
        executor: Executor = map,
    ) -> np.ndarray:
        """Return each action's probability for each box of `table`, as (people, classes).

        The people are each other's context. `entries` locates their videos in the clip store. The result is 0 where
        `labelled`, of the same shape, is false. Features that another model could reuse are kept in `cache_dir`, if it
        is given.
        """
        card, views = self.card, self.card.clip.test_views()
        if labelled is None:
            labelled = np.ones((len(table), len(card.classes)), bool)
        ranked = sort_detections(table.reset_index(drop=True))
        features = None
        if cache_dir and card.action.frozen:
            features = self._feature_reader(ranked, entries, cache_dir, executor)
        probabilities = np.empty(labelled.shape)
        with (
            self._open_bank(ranked, entries, cache_dir, executor) as bank,
            progress_bar("Scoring actions", len(table) * len(views), "person") as bar,
        ):
            if features:  # only the head is left to run, which is not worth a worker
                scorer = ActionScorer(card, self.network, self.hardware, features, bank)
                probabilities[ranked.index] = scorer.probabilities(labelled[ranked.index], views, bar.update)
            else:
                for rows, part in executor(_ScoreVideos(self, bank), _split_into_jobs(ranked, entries, labelled)):
                    probabilities[rows] = part
                    bar.update(len(rows) * len(views))
        return probabilities

    @torch.no_grad()
    def write_bank(
        self,
        folder: Path,
        proposals: pd.DataFrame,
        entries: Mapping[str, StoragePath],
        settings: BankSettings,
        cache_dir: StoragePath,
        executor: Executor = map,
    ) -> None:
        """Write a feature bank of this model's actor features for the most confident of `proposals`."""
        people = select_bank_boxes(proposals, settings)
        reader = self._feature_reader(people, entries, cache_dir, executor, max_views=1)
        keyframes, view = reader.keyframes, self.card.clip.test_views()[0]
        clips = (reader.read([keyframes.sample(n, view)]).actors for n in range(len(keyframes.counts)))
        features = (self.network.pool_time_axis(actors.to(self.hardware.device)).cpu().numpy() for actors in clips)
        StoredFeatureBank.write(folder, people, features, self.network.actor_width)

    def _feature_reader(
        self,
        table: pd.DataFrame,
        entries: Mapping[str, StoragePath],
        cache_dir: StoragePath,
        executor: Executor = map,
        max_views: int | None = None,
    ) -> FeatureReader:
        pixels = PixelReader(KeyframeIndex(table), entries, self.card.input_spec)
        views = self.card.clip.test_views()[:max_views]
        reader = FeatureReader(pixels, lambda *keyframe: views, self.card, self.network, cache_dir, executor)
        prefetch_to_cache(file for video in range(len(pixels.entries)) for file in reader.files_of(video))
        return reader

    @contextmanager
    def _open_bank(
        self,
        people: pd.DataFrame,
        entries: Mapping[str, StoragePath],
        cache_dir: StoragePath | None,
        executor: Executor,
    ) -> Iterator[FeatureBank | None]:
        if self.first_stage is None:
            yield None
            return
        with scratch_folder() as scratch:
            self.first_stage.write_bank(
                scratch, people, entries, self.card.action.bank, cache_dir or scratch, executor if cache_dir else map
            )
            yield FeatureBank.from_folder(scratch, self.card.action.bank)


@dataclass(frozen=True)
class ActionScorer:
    """Runs a network on all of a reader's people, for validation, evaluation and prediction alike."""

    card: ModelCard
    network: ActionNetwork
    hardware: Hardware
    reader: InputReader
    bank: FeatureBank | None = None
    shard: tuple[int, int] = (0, 1)  # this worker's rank and the world size; other workers' people get 0

    def probabilities(
        self, labelled: np.ndarray, views: list[ViewSpec], on_progress: Callable[[int], object] = lambda people: None
    ) -> np.ndarray:
        """Return (people, classes), averaged over the views. It is 0 where `labelled`, of that shape, is false."""
        card, total = self.card, np.zeros(labelled.shape)
        known = torch.from_numpy(card.with_background(labelled, True))
        for view in views:
            logits, own = torch.zeros(known.shape), torch.zeros(len(known), 1, dtype=torch.bool)
            for rows, part in self._logits(view):
                logits[rows], own[rows] = part, True
                on_progress(len(rows))
            if view.flip:
                logits[:, : len(card.classes)] = logits[:, flipped_class_indices(list(card.classes), card.clip)]
            total += card.objective.probabilities(logits, known & own)[:, : len(card.classes)].numpy()
        return total / len(views)

    @torch.no_grad()
    def _logits(self, view: ViewSpec) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield each batch's rows of the table, and their logits of (people, outputs)."""
        keyframes, has_memory = self.reader.keyframes, self.card.action.interaction.has_memory
        own = slice(self.shard[0], None, self.shard[1])
        if has_memory:
            runs = [keyframes.of_video(video) for video in range(len(keyframes.videos))[own]]
        else:
            runs = [np.arange(len(keyframes.counts))[own]]
        batches = [batch for run in runs for batch in keyframes.in_batches(run)]
        loaded = zip(batches, self.hardware.prefetch(partial(self._read, view), batches), strict=True)
        for numbers, batch in self._with_memory(loaded) if has_memory else loaded:
            if self.bank:
                batch = batch._replace(bank=self.bank.read(keyframes, numbers))
            with self.hardware.autocast():
                logits, _ = self.network(batch.to(self.hardware.device))
            yield np.concatenate([keyframes.rows_of(number) for number in numbers]), logits.cpu()

    def _with_memory(self, loaded: Iterable[_NumberedBatch]) -> Iterator[_NumberedBatch]:
        """Encode a whole video first, and then yield its batches as features, each with its window of memory."""
        keyframes, settings = self.reader.keyframes, self.card.action.interaction
        windows = WindowIndex(keyframes, settings.people)
        for _, video in groupby(loaded, lambda one: keyframes.video_of[one[0][0]]):
            encoded, remembered = [], []
            for numbers, batch in video:
                with self.hardware.autocast():
                    features = self.network.encode(batch.to(self.hardware.device))
                actors = self.network.pool_time_axis(features.actors).cpu()
                remembered.append(actors[batch.actor_index.slots < settings.people])
                encoded.append((numbers, ActionBatch(features.cpu(), batch.actor_index)))
            table, first_row = torch.cat(remembered).numpy(), windows.starts[encoded[0][0][0]]
            for numbers, batch in encoded:
                rows = windows.around(keyframes, numbers, 2 * settings.reach + 1) - first_row
                yield numbers, batch._replace(memory=torch.from_numpy(gather_rows(table, rows)))

    def _read(self, view: ViewSpec, numbers: np.ndarray, cropper: Cropper) -> ActionBatch:
        samples = [self.reader.keyframes.sample(number, view) for number in numbers]
        return ActionBatch(self.reader.read(samples, cropper), ActorIndex.of(samples))


def model_hash(folder: Path) -> str:
    """Hash a model folder's weights and card."""
    return hashlib.sha256((folder / WEIGHTS_FILE).read_bytes() + (folder / MODEL_CARD_FILE).read_bytes()).hexdigest()


def has_custom_code(folder: Path) -> bool:
    """Tell whether loading a model folder would run a custom backbone's code."""
    if not (folder / MODEL_CARD_FILE).exists():
        return False
    return ModelCard.load(folder).action.backbone.kind == "custom" or has_custom_code(folder / FIRST_STAGE_DIR)


def require_trusted(folder: Path, trust_code: bool, is_own: Callable[[], bool] = lambda: False) -> None:
    """Refuse a folder with a custom backbone, which is Python code, unless it is trusted or was trained here."""
    if not trust_code and has_custom_code(folder) and not is_own():
        raise UserError(f"{folder} has a custom backbone. To let its code run, pass --trust-code or trust_code=True.")


def copy_model(source: Path, destination: Path) -> None:
    """Copy a model's weights, card and first stage, and no other file of its folder."""
    destination.mkdir(exist_ok=True)
    for name in (MODEL_CARD_FILE, WEIGHTS_FILE):
        shutil.copyfile(source / name, destination / name)
    if (source / FIRST_STAGE_DIR).exists():
        copy_model(source / FIRST_STAGE_DIR, destination / FIRST_STAGE_DIR)


class _ScoringJob(NamedTuple):
    """The people of a few whole videos. Their index holds their rows in the full table."""

    people: pd.DataFrame
    entries: dict[str, StoragePath]
    labelled: np.ndarray


def _split_into_jobs(
    people: pd.DataFrame, entries: Mapping[str, StoragePath], labelled: np.ndarray
) -> list[_ScoringJob]:
    """Split the people by video. Jobs depend on the people alone, so any number of workers gives the same scores."""
    counts, size = people.groupby("video").size(), max(1, min(PEOPLE_PER_JOB, len(people) // MIN_JOBS))
    job_of = (counts.cumsum() - counts) // size
    return [
        _ScoringJob(job, {video: entries[video] for video in job.video.unique()}, labelled[job.index])
        for _, job in people.groupby(people.video.map(job_of))
    ]


@dataclass(frozen=True)
class _ScoreVideos:
    """The workload that scores each job's people from their pixels."""

    model: ActionModel
    bank: FeatureBank | None

    def size(self, job: _ScoringJob) -> int:
        return len(job.people)

    def reads(self, job: _ScoringJob) -> list[StoragePath]:
        return [file for entry in job.entries.values() for file in entry_files(entry)]

    def __call__(self, job: _ScoringJob) -> tuple[pd.Index, np.ndarray]:
        model, card = self.model, self.model.card
        reader = PixelReader(KeyframeIndex(job.people), job.entries, card.input_spec)
        scorer = ActionScorer(card, model.network, model.hardware, reader, self.bank)
        return job.people.index, scorer.probabilities(job.labelled, card.clip.test_views())
