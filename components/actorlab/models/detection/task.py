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
from actorlab.core.hardware import Hardware
from actorlab.core.places import Place
from actorlab.data.prepared import Prepared
from actorlab.evaluation.detections import Verdict
from actorlab.models.detection.finder import people_on
from actorlab.models.detection.keyframes import TrainingKeyframes
from actorlab.models.detection.members import MemberSettings
from actorlab.models.detection.pictures import padded
from actorlab.models.detection.rcnn.network import CascadeRCNN
from actorlab.models.detection.rcnn.released import start_from
from actorlab.models.detection.rcnn.targets import Truth
from actorlab.models.detection.saved import DETECTOR_CARD, CrowdDetector, DetectorCard, read_detector
from actorlab.models.weights import save_model
from actorlab.training.task import Task
from actorlab.video.crops import Cutter, cut_here
from actorlab.video.ingest import StoreSettings
from actorlab.video.layout import files_of
from actorlab.video.reader import open_stored


class Batch(NamedTuple):
    pictures: torch.Tensor  # uint8 (pictures, height, width, 3)
    truths: list[Truth]


class DetectorTask(Task[Batch]):
    """A sample is one keyframe of the main dataset or of an extra one, with or without people."""

    unit, score_name = "pictures", "ap"

    def __init__(
        self,
        settings: MemberSettings,
        prepared: Prepared,
        store: StoreSettings,
        extras: Mapping[str, Prepared] = {},
        start: Path | None = None,
        seed: int = 0,
    ) -> None:
        """`extras` has the datasets that `settings.extra_data` names, and `start` is where `start_from` is."""
        source = read_detector(start)[1] if start else None
        if source:
            settings = settings.model_copy(update={"network": settings.network.starting_from(source.network)})
        self._settings = settings
        extras = {name: extras[name] for name in settings.extra_data}
        self._keyframes = TrainingKeyframes(prepared, extras, settings.extra_data)
        self.pool = self._keyframes.pool
        earlier = source.training_videos if source else ()
        seen = prepared.seen_after_training(["train"], extras.values(), earlier, f"The detector in {start}")
        self.card = DetectorCard(
            network=settings.network,
            pictures=settings.pictures,
            store=store,
            full_precision=settings.train.precision == "fp32",
            training_videos=seen,
        )
        self._validation = prepared.dataset.of_split("val").at_most(settings.train.validation_keyframes)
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
        self, samples: np.ndarray, seed: list[int], cutter: Cutter = cut_here, global_batch: np.ndarray | None = None
    ) -> Batch:
        short_side = np.random.default_rng(seed).choice(self._settings.pictures.short_sides)  # one a step: less padding
        return self._read(samples, seed, short_side, cutter, samples if global_batch is None else global_batch)

    def largest_sample(self) -> Batch:
        pictures, aspects = self._settings.pictures, self._keyframes.aspects
        short_side, lengths = max(pictures.short_sides), np.maximum(aspects, 1 / aspects)
        areas = lengths * np.minimum(short_side, pictures.max_long_side / lengths) ** 2
        return self._read(sample := areas.argmax(keepdims=True), [0], short_side, cut_here, sample)

    def describe(self, samples: np.ndarray) -> list[str]:
        return [self._keyframes.describe(sample) for sample in samples]

    def reads(self, samples: np.ndarray) -> list[Place]:
        return [file for entry in self._keyframes.entries_of(samples) for file in files_of(entry)]

    def summed_loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        return model(batch.pictures, batch.truths)

    def validate(self, model: nn.Module, hardware: Hardware) -> float:
        """AP. It also chooses the threshold that is saved with these weights."""
        assert isinstance(model, CascadeRCNN)
        keyframes = self._validation.keyframes[dist.get_rank() :: dist.get_world_size()]
        mine = people_on(CrowdDetector(self.card, model, hardware), keyframes, self._entries)
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, mine)
        verdict = Verdict.of(self._validation, pd.concat([table for part in everyones for table in part]))
        self.card = self.card.model_copy(update={"threshold": verdict.best_threshold()})
        return verdict.ap

    def save(self, model: nn.Module, folder: Path) -> None:
        save_model(model, self.card, DETECTOR_CARD, folder)

    def _read(
        self, samples: np.ndarray, seed: list[int], short_side: int, cutter: Cutter, global_batch: np.ndarray
    ) -> Batch:
        settings, cuts, truths = self._settings.pictures, [], []
        for sample in samples:
            entry, seconds, people, ignored = self._keyframes[sample]
            rng = np.random.default_rng([*seed, 1 + sample])
            picture, people, ignored = settings.augment(open_stored(entry), seconds, people, ignored, short_side, rng)
            cuts.append(picture)
            truths.append(Truth(torch.from_numpy(people), torch.from_numpy(ignored), int(rng.integers(2**63))))
        cutter(cuts)
        # Padding changes a picture's loss, so it goes by the whole step and not by the micro-batch.
        sizes = [
            settings.training_size(open_stored(one), short_side) for one in self._keyframes.entries_of(global_batch)
        ]
        return Batch(torch.from_numpy(padded([one.crops[0][0] for one in cuts], *np.max(sizes, axis=0))), truths)


def _first_network(settings: MemberSettings, start: Path | None, seed: int) -> CascadeRCNN:
    torch.manual_seed(seed)
    network = CascadeRCNN(settings.network, download=start is None)
    if start:
        tensors, source = read_detector(start)
        start_from(network, tensors, source.network, start)
    return network
