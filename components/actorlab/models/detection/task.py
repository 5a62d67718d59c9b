"""The training task of a detector, and the weighted mix of datasets that it draws keyframes from."""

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
from actorlab.models.detection.pictures import pad_pictures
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

# Pictures are batched by aspect ratio (width over height), in the groups that these edges separate.
ASPECT_EDGES = (0.65, 0.9, 1.15, 1.55)
NO_PEOPLE = "Nobody is labelled on the {split} keyframes. Import more labels, or change data.split_seed."


class DetectionBatch(NamedTuple):
    """A batch of padded training pictures, with the labels of each."""

    pictures: torch.Tensor  # uint8 (pictures, height, width, 3)
    truths: list[PictureLabels]


class DetectorTask(TrainTask[DetectionBatch]):
    """The `TrainTask` of one detector. A sample is a keyframe of any of its datasets, with or without people."""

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
        """`extras` holds the datasets of `settings.extra_data`, and `start` is the local path of `start_from`."""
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
            raise UserError(NO_PEOPLE.format(split="validation"))
        self._entries = prepared.entries
        # The weights travel with the task, so that no worker needs to read a file or reach a hub.
        self._initial_weights = _initial_network(settings, start, seed).state_dict()

    def build_model(self) -> nn.Module:
        """Return a new network with the initial weights."""
        network = CascadeRCNN(self._settings.network, download=False)
        network.load_state_dict(self._initial_weights)
        return network

    def lr_scale(self, parameter_name: str) -> float:
        """Return `backbone_lr` for the backbone's parameters, and 1 for the others."""
        return self._settings.backbone_lr if parameter_name.startswith("backbone.") else 1.0

    def load(
        self,
        samples: np.ndarray,
        seed: list[int],
        cropper: Cropper = crop_in_process,
        global_batch: np.ndarray | None = None,
    ) -> DetectionBatch:
        """Read and augment these keyframes, at a short side that is drawn from the seed."""
        # One size for the whole step keeps the padding small.
        short_side = np.random.default_rng(seed).choice(self._settings.pictures.short_sides)
        return self._read(samples, seed, short_side, cropper, samples if global_batch is None else global_batch)

    def largest_sample(self) -> DetectionBatch:
        """Return a batch of the keyframe that has the most pixels at the largest training size."""
        pictures, aspects = self._settings.pictures, self._keyframes.aspects
        short_side, lengths = max(pictures.short_sides), np.maximum(aspects, 1 / aspects)
        areas = lengths * np.minimum(short_side, pictures.max_long_side / lengths) ** 2
        return self._read(sample := areas.argmax(keepdims=True), [0], short_side, crop_in_process, sample)

    def describe(self, samples: np.ndarray) -> list[str]:
        """Return each sample's video and time."""
        return [self._keyframes.describe(sample) for sample in samples]

    def files_needed(self, samples: np.ndarray) -> list[StoragePath]:
        """Return the clip store's files for the videos of these samples."""
        return [file for entry in self._keyframes.entries_of(samples) for file in entry_files(entry)]

    def summed_loss(self, model: Callable[..., Any], batch: DetectionBatch) -> torch.Tensor:
        """Return the sum of the pictures' losses."""
        return model(batch.pictures, batch.truths)

    def validate(self, model: nn.Module, hardware: Hardware) -> float:
        """Return the validation AP, and choose the score threshold that is saved with these weights."""
        assert isinstance(model, CascadeRCNN)
        keyframes = self._validation.keyframes[dist.get_rank() :: dist.get_world_size()]
        detections = detect_on_keyframes(CrowdDetector(self.card, model, hardware), keyframes, self._entries)
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, detections)
        matches = DetectionMatches.of(self._validation, pd.concat([table for part in gathered for table in part]))
        self.card = self.card.model_copy(update={"threshold": matches.best_threshold()})
        return matches.ap

    def save(self, model: nn.Module, folder: Path) -> None:
        """Write the weights and the detector's card."""
        save_model(model, self.card, DETECTOR_CARD, folder)

    def _read(
        self, samples: np.ndarray, seed: list[int], short_side: int, cropper: Cropper, global_batch: np.ndarray
    ) -> DetectionBatch:
        settings, requests, truths = self._settings.pictures, [], []
        for sample in samples:
            entry, seconds, people, ignored = self._keyframes[sample]
            rng = np.random.default_rng([*seed, 1 + sample])
            picture, people, ignored = settings.augment(open_stored(entry), seconds, people, ignored, short_side, rng)
            requests.append(picture)
            truths.append(PictureLabels(torch.from_numpy(people), torch.from_numpy(ignored), int(rng.integers(2**63))))
        cropper(requests)
        # Padding changes a picture's loss, so its size comes from the global batch and not from the micro-batch.
        sizes = [
            settings.training_size(open_stored(one), short_side) for one in self._keyframes.entries_of(global_batch)
        ]
        pictures = pad_pictures([request.crops[0][0] for request in requests], *np.max(sizes, axis=0))
        return DetectionBatch(torch.from_numpy(pictures), truths)


class TrainingKeyframes:
    """The keyframes of the training splits of the main dataset and the extra ones, indexed by sample."""

    def __init__(
        self, main: PreparedDataset, extras: Mapping[str, PreparedDataset], weights: Mapping[str, float]
    ) -> None:
        """`weights` says how often each extra dataset is drawn. The main dataset has a weight of 1."""
        for name, extra in extras.items():
            main.require_disjoint(extra, name)
        datasets, dataset_weights = [main, *extras.values()], [1, *(weights[name] for name in extras)]
        parts = [prepared.dataset.of_split("train") for prepared in datasets]
        if all(part.boxes.empty for part in parts):
            raise UserError(NO_PEOPLE.format(split="training"))
        keyframes = pd.concat(map(_keyframe_table, parts, datasets, dataset_weights, strict=True))
        self._entry_of, self._entries = pd.factorize(keyframes.entry)
        self._video_of, self._videos = pd.factorize(keyframes.video)
        self._seconds = keyframes.seconds.to_numpy()
        self._people, self._ignored = (_BoxesByKeyframe(parts, table) for table in ("boxes", "ignored"))
        self.aspects = keyframes.aspect.to_numpy()  # width over height
        groups = np.searchsorted(ASPECT_EDGES, self.aspects)
        self.pool = SamplePool(np.ones(len(keyframes), int), keyframes.weight.to_numpy(), groups)

    def describe(self, sample: int) -> str:
        """Return the sample's video and time."""
        return f"{self._videos[self._video_of[sample]]} at {self._seconds[sample]:g} s"

    def entries_of(self, samples: np.ndarray) -> list[StoragePath]:
        """Return the clip store's entries for these samples, each once, in the order of first use."""
        return list(self._entries[pd.unique(self._entry_of[samples])])

    def __getitem__(self, sample: int) -> tuple[StoragePath, float, np.ndarray, np.ndarray]:
        """Return the sample's entry in the clip store, its time, and its people and ignore regions as (boxes, 4)."""
        return self._entries[self._entry_of[sample]], self._seconds[sample], self._people[sample], self._ignored[sample]


def _initial_network(settings: MemberSettings, start: Path | None, seed: int) -> CascadeRCNN:
    torch.manual_seed(seed)
    network = CascadeRCNN(settings.network, download=start is None)
    if start:
        tensors, source = read_detector(start)
        load_pretrained(network, tensors, source.network, start)
    return network


class _BoxesByKeyframe:
    """Each keyframe's boxes, stored as one array of boxes and one of offsets."""

    def __init__(self, parts: list[Dataset], table: str) -> None:
        counts = [
            np.bincount(keyframe_indices(part.keyframes, getattr(part, table)), minlength=len(part.keyframes))
            for part in parts
        ]
        self._starts = np.append(0, np.cumsum(np.concatenate(counts)))
        # `Dataset.of_split` has put the rows in the order of the keyframes.
        self._boxes = np.concatenate([getattr(part, table)[BOX].to_numpy(float) for part in parts])

    def __getitem__(self, sample: int) -> np.ndarray:
        return self._boxes[self._starts[sample] : self._starts[sample + 1]]


def _keyframe_table(part: Dataset, prepared: PreparedDataset, weight: float) -> pd.DataFrame:
    videos = part.videos.set_index("video").loc[part.keyframes.video]
    return part.keyframes.assign(
        entry=part.keyframes.video.map(prepared.entries),
        weight=weight / max(1, len(part.keyframes)),
        aspect=(videos.width / videos.height).to_numpy(float),
    )
