"""Training a detector, as a task for the one loop."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch import nn

from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath
from actorlab.data.dataset import Dataset, PreparedDataset
from actorlab.data.tables import BOX, keyframe_indices
from actorlab.evaluation.detections import DetectionMatches
from actorlab.models.detection.detector import (
    DETECTOR_CARD,
    CrowdDetector,
    DetectorCard,
    detect_on_keyframes,
    read_detector,
)
from actorlab.models.detection.pictures import padded
from actorlab.models.detection.rcnn.converters import load_pretrained
from actorlab.models.detection.rcnn.network import CascadeRCNN
from actorlab.models.detection.rcnn.targets import PictureLabels
from actorlab.models.detection.settings import MemberSettings
from actorlab.models.weights import save_model
from actorlab.training.hardware import Hardware
from actorlab.training.sampling import SamplePool
from actorlab.training.task import TrainTask
from actorlab.video.clips import Cropper, crop_in_process
from actorlab.video.store import StoreSettings, entry_files, open_stored


class DetectionBatch(NamedTuple):
    pictures: torch.Tensor  # uint8 (pictures, height, width, 3)
    truths: list[PictureLabels]


class DetectorTask(TrainTask[DetectionBatch]):
    """A sample is one keyframe of the main dataset or of an extra one, with or without people."""

    unit, score_name = "pictures", "ap"

    def __init__(
        self,
        settings: MemberSettings,
        prepared: PreparedDataset,
        store: StoreSettings,
        extras: Mapping[str, PreparedDataset] = {},
        start: Path | None = None,
        seed: int = 0,
    ) -> None:
        """`extras` has the datasets that `settings.extra_data` names, and `start` is where `load_pretrained` is."""
        source = read_detector(start)[1] if start else None
        if source:
            settings = settings.model_copy(update={"network": settings.network.starting_from(source.network)})
        self._settings = settings
        extras = {name: extras[name] for name in settings.extra_data}
        self._keyframes = TrainingKeyframes(prepared, extras, settings.extra_data)
        self.pool = self._keyframes.pool
        earlier = source.training_videos if source else ()
        seen = prepared.training_content_ids(["train"], extras.values(), earlier, f"The detector in {start}")
        self.card = DetectorCard(
            network=settings.network,
            pictures=settings.pictures,
            store=store,
            full_precision=settings.train.precision == "fp32",
            training_videos=seen,
        )
        self._validation = prepared.dataset.of_split("val").sample_keyframes(settings.train.validation_keyframes)
        if self._validation.boxes.empty:
            raise UserError("Nobody is labelled on the validation keyframes. Import more, or change data.split_seed.")
        self._entries = prepared.entries
        self._first_weights = _first_network(settings, start, seed).state_dict()  # so no worker needs a file or a hub

    def build_model(self) -> nn.Module:
        network = CascadeRCNN(self._settings.network, download=False)
        network.load_state_dict(self._first_weights)
        return network

    def lr_scale(self, parameter_name: str) -> float:
        return self._settings.backbone_lr if parameter_name.startswith("backbone.") else 1.0

    def load(
        self,
        samples: np.ndarray,
        seed: list[int],
        cropper: Cropper = crop_in_process,
        global_batch: np.ndarray | None = None,
    ) -> DetectionBatch:
        short_side = np.random.default_rng(seed).choice(self._settings.pictures.short_sides)  # one a step: less padding
        return self._read(samples, seed, short_side, cropper, samples if global_batch is None else global_batch)

    def largest_sample(self) -> DetectionBatch:
        pictures, aspects = self._settings.pictures, self._keyframes.aspects
        short_side, lengths = max(pictures.short_sides), np.maximum(aspects, 1 / aspects)
        areas = lengths * np.minimum(short_side, pictures.max_long_side / lengths) ** 2
        return self._read(sample := areas.argmax(keepdims=True), [0], short_side, crop_in_process, sample)

    def describe(self, samples: np.ndarray) -> list[str]:
        return [self._keyframes.describe(sample) for sample in samples]

    def files_needed(self, samples: np.ndarray) -> list[StoragePath]:
        return [file for entry in self._keyframes.entries_of(samples) for file in entry_files(entry)]

    def summed_loss(self, model: Callable[..., Any], batch: DetectionBatch) -> torch.Tensor:
        return model(batch.pictures, batch.truths)

    def validate(self, model: nn.Module, hardware: Hardware) -> float:
        """AP. It also chooses the threshold that is saved with these weights."""
        assert isinstance(model, CascadeRCNN)
        keyframes = self._validation.keyframes[dist.get_rank() :: dist.get_world_size()]
        mine = detect_on_keyframes(CrowdDetector(self.card, model, hardware), keyframes, self._entries)
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, mine)
        verdict = DetectionMatches.of(self._validation, pd.concat([table for part in everyones for table in part]))
        self.card = self.card.model_copy(update={"threshold": verdict.best_threshold()})
        return verdict.ap

    def save(self, model: nn.Module, folder: Path) -> None:
        save_model(model, self.card, DETECTOR_CARD, folder)

    def _read(
        self, samples: np.ndarray, seed: list[int], short_side: int, cropper: Cropper, global_batch: np.ndarray
    ) -> DetectionBatch:
        settings, cuts, truths = self._settings.pictures, [], []
        for sample in samples:
            entry, seconds, people, ignored = self._keyframes[sample]
            rng = np.random.default_rng([*seed, 1 + sample])
            picture, people, ignored = settings.augment(open_stored(entry), seconds, people, ignored, short_side, rng)
            cuts.append(picture)
            truths.append(PictureLabels(torch.from_numpy(people), torch.from_numpy(ignored), int(rng.integers(2**63))))
        cropper(cuts)
        # Padding changes a picture's loss, so it goes by the whole step and not by the micro-batch.
        sizes = [
            settings.training_size(open_stored(one), short_side) for one in self._keyframes.entries_of(global_batch)
        ]
        return DetectionBatch(
            torch.from_numpy(padded([one.crops[0][0] for one in cuts], *np.max(sizes, axis=0))), truths
        )


def _first_network(settings: MemberSettings, start: Path | None, seed: int) -> CascadeRCNN:
    torch.manual_seed(seed)
    network = CascadeRCNN(settings.network, download=start is None)
    if start:
        tensors, source = read_detector(start)
        load_pretrained(network, tensors, source.network, start)
    return network


# JOINED: The keyframes that a detector trains on: a weighted mix of datasets.

# Pictures are batched with others between the same two of these widths over heights.
ASPECT_EDGES = (0.65, 0.9, 1.15, 1.55)


class TrainingKeyframes:
    def __init__(
        self, main: PreparedDataset, extras: Mapping[str, PreparedDataset], weights: Mapping[str, float]
    ) -> None:
        """The main dataset has weight 1. Only the training split of each is used."""
        for name, extra in extras.items():
            main.require_disjoint(extra, name)
        parts = [one.dataset.of_split("train") for one in (main, *extras.values())]
        if all(part.boxes.empty for part in parts):
            raise UserError("Nobody is labelled on the training keyframes. Import more, or change data.split_seed.")
        keyframes = pd.concat(
            _described(part, prepared, weight)
            for part, prepared, weight in zip(
                parts, (main, *extras.values()), (1, *(weights[name] for name in extras)), strict=True
            )
        )
        self._entry_of, self._entries = pd.factorize(keyframes.entry)
        self._video_of, self._videos = pd.factorize(keyframes.video)
        self._seconds = keyframes.seconds.to_numpy()
        self._people, self._ignored = (_ByKeyframe(parts, table) for table in ("boxes", "ignored"))
        self.aspects = keyframes.aspect.to_numpy()  # width over height
        groups = np.searchsorted(ASPECT_EDGES, self.aspects)
        self.pool = SamplePool(np.ones(len(keyframes), int), keyframes.weight.to_numpy(), groups)

    def describe(self, number: int) -> str:
        return f"{self._videos[self._video_of[number]]} at {self._seconds[number]:g} s"

    def entries_of(self, numbers: np.ndarray) -> list[StoragePath]:
        return list(self._entries[pd.unique(self._entry_of[numbers])])

    def __getitem__(self, number: int) -> tuple[StoragePath, float, np.ndarray, np.ndarray]:
        """Its video in the store, its time, its people and its ignore regions."""
        return self._entries[self._entry_of[number]], self._seconds[number], self._people[number], self._ignored[number]


class _ByKeyframe:
    """Each keyframe's boxes, in two flat arrays."""

    def __init__(self, parts: list[Dataset], table: str) -> None:
        counts = [
            np.bincount(keyframe_indices(part.keyframes, getattr(part, table)), minlength=len(part.keyframes))
            for part in parts
        ]
        self._starts = np.append(0, np.cumsum(np.concatenate(counts)))
        # `Dataset.at` has put the rows in the order of the keyframes.
        self._boxes = np.concatenate([getattr(part, table)[BOX].to_numpy(float) for part in parts])

    def __getitem__(self, number: int) -> np.ndarray:
        return self._boxes[self._starts[number] : self._starts[number + 1]]


def _described(part: Dataset, prepared: PreparedDataset, weight: float) -> pd.DataFrame:
    videos = part.videos.set_index("video").loc[part.keyframes.video]
    return part.keyframes.assign(
        entry=part.keyframes.video.map(prepared.entries),
        weight=weight / max(1, len(part.keyframes)),
        aspect=(videos.width / videos.height).to_numpy(float),
    )
