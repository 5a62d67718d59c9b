"""What every detector can do."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from actorlab.core.artifacts import read_card
from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath
from actorlab.core.section import Section
from actorlab.data.tables import BOX
from actorlab.models.detection.pictures import PictureSettings
from actorlab.models.detection.rcnn.settings import NetworkSettings
from actorlab.models.pretrained import from_pretrained, from_pretrained_strict, import_transformers
from actorlab.models.weights import StateDict, read_weights, save_model
from actorlab.training.hardware import Hardware
from actorlab.video.store import StoreSettings, VideoReader, open_stored

MIN_SCORE = 0.01
PICTURES_PER_BATCH = 4
DETECTION_COLUMNS = ["seconds", *BOX, "score"]


class PersonDetector(Protocol):
    def detect(self, video: VideoReader, seconds: np.ndarray) -> list[np.ndarray]:
        """For each time, rows of fractional x1, y1, x2, y2 and a score above the floor, best first."""

    def save(self, folder: Path) -> None: ...


def detections_table(seconds: np.ndarray, found: list[np.ndarray]) -> pd.DataFrame:
    times = np.repeat(seconds, [len(rows) for rows in found])
    return pd.DataFrame(np.column_stack([times, np.concatenate([np.empty((0, 5)), *found])]), columns=DETECTION_COLUMNS)


def detect_on_keyframes(
    finder: PersonDetector, keyframes: pd.DataFrame, entries: Mapping[str, StoragePath]
) -> list[pd.DataFrame]:
    """A table for each video."""
    times = {video: seconds.to_numpy() for video, seconds in keyframes.groupby("video").seconds}
    return [
        detections_table(seconds, finder.detect(open_stored(entries[video]), seconds)).assign(video=video)
        for video, seconds in times.items()
    ]


# JOINED: One of our detectors on disk: safetensors weights, and a card that says how to use them.

if TYPE_CHECKING:  # torchvision takes two seconds to import, so it waits until a network is wanted
    from actorlab.models.detection.rcnn.network import CascadeRCNN

DETECTOR_CARD = "detector.json"


class DetectorCard(Section):
    format_version: int = 1
    network: NetworkSettings
    pictures: PictureSettings = PictureSettings()
    store: StoreSettings = StoreSettings()
    full_precision: bool = False  # or bf16, on hardware that has it
    threshold: float = 0.5  # for use on its own; a training chooses it on validation
    training_videos: tuple[str, ...] = ()  # their identities, with those of the weights that it started from


def read_detector(path: Path) -> tuple[StateDict, DetectorCard]:
    """From a folder of ours, or a file that CrowdDet or torchvision released."""
    from actorlab.models.detection.rcnn.converters import TORCHVISION_LONG_SIDE, convert_detector_checkpoint

    if path.is_dir():
        if not (path / DETECTOR_CARD).is_file():
            raise UserError(f"{path} is not one member's folder: it lacks {DETECTOR_CARD}.")
        return read_weights(path), read_card(DetectorCard, path / DETECTOR_CARD)
    tensors, network = convert_detector_checkpoint(path)
    pictures = (
        PictureSettings(max_long_side=TORCHVISION_LONG_SIDE) if network.torchvision_geometry else PictureSettings()
    )
    return tensors, DetectorCard(network=network, pictures=pictures)


def to_fractional_boxes(pixels: Tensor, height: int, width: int) -> Tensor:
    """Rows of a box in pixels and a score, as fractions. A box is clipped to the picture, or dropped if outside it."""
    x1, y1, x2, y2, scores = pixels.unbind(1)
    rows = torch.stack([x1 / width, y1 / height, x2 / width, y2 / height, scores], dim=1).clamp(0, 1)
    return rows[(rows[:, 0] < rows[:, 2]) & (rows[:, 1] < rows[:, 3])]


@dataclass(frozen=True)
class CrowdDetector:
    card: DetectorCard
    network: CascadeRCNN
    hardware: Hardware

    @classmethod
    def load(cls, path: Path, short_side: int | None = None) -> CrowdDetector:
        from actorlab.models.detection.rcnn.converters import load_pretrained
        from actorlab.models.detection.rcnn.network import CascadeRCNN

        tensors, card = read_detector(path)
        if short_side:
            longest = card.pictures.max_long_side * short_side // card.pictures.test_short_side
            pictures = card.pictures.model_copy(update={"test_short_side": short_side, "max_long_side": longest})
            card = card.model_copy(update={"pictures": pictures})
        network = CascadeRCNN(card.network, download=False)
        hardware = Hardware.detect("fp32" if card.full_precision else "auto")
        load_pretrained(network, tensors, card.network, path)
        return cls(card, network.to(hardware.device).eval(), hardware)

    def detect(self, video: VideoReader, seconds: np.ndarray) -> list[np.ndarray]:
        found = []
        for first in range(0, len(seconds), PICTURES_PER_BATCH):
            pictures = self.card.pictures.read(video, seconds[first : first + PICTURES_PER_BATCH])
            with self.hardware.autocast():
                batch = self.network.detect(torch.from_numpy(pictures).to(self.hardware.device), MIN_SCORE)
            found += [to_fractional_boxes(pixels.cpu().double(), *pictures.shape[1:3]).numpy() for pixels in batch]
        return found

    def save(self, folder: Path) -> None:
        save_model(self.network, self.card, DETECTOR_CARD, folder)


# JOINED: An off-the-shelf person detector from the Hugging Face hub.


class HubDetector:
    def __init__(self, source: str, short_side: int | None = None) -> None:
        """`source` is its name there, or a folder."""
        transformers = import_transformers()
        self.processor = from_pretrained(transformers.AutoImageProcessor, source)
        model = from_pretrained_strict(transformers.AutoModelForObjectDetection, source)
        self._people = [number for number, name in model.config.id2label.items() if name.lower() == "person"]
        if not self._people:
            raise UserError(f"The detector {source} has no class called person.")
        own_size = {name: side for name, side in dict(self.processor.size).items() if side}
        self.size = {"shortest_edge": short_side, "longest_edge": 2 * short_side} if short_side else own_size
        self._device = Hardware.detect().device
        self.model = model.to(self._device, memory_format=torch.channels_last).eval()

    def detect(self, video: VideoReader, seconds: np.ndarray) -> list[np.ndarray]:
        pictures, found = video.rgb_frames(seconds), []
        while batch := list(islice(pictures, PICTURES_PER_BATCH)):
            found += self._detect(batch)
        return found

    def save(self, folder: Path) -> None:
        self.model.to(memory_format=torch.contiguous_format).save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def postprocess(self, outputs: Any, floor: float | Tensor) -> list[Tensor]:
        """From the model's outputs to each picture's rows of a fractional box and a score, best first."""
        found = []
        for result in self.processor.post_process_object_detection(outputs, threshold=floor):
            rows = torch.cat([result["boxes"].clamp(0, 1), result["scores"][:, None]], dim=1)
            rows = rows[reduce(or_, (result["labels"] == number for number in self._people))]
            found.append(rows[rows[:, 4].argsort(descending=True, stable=True)])
        return found

    @torch.no_grad()
    def _detect(self, pictures: list[np.ndarray]) -> list[np.ndarray]:
        inputs = self.processor(images=pictures, return_tensors="pt", input_data_format="channels_last", size=self.size)
        outputs = self.model(**inputs.to(self._device))
        return [rows.cpu().double().numpy() for rows in self.postprocess(outputs, MIN_SCORE)]


def load_detector(model: Path | str, short_side: int | None) -> PersonDetector:
    """A folder of ours or a file of released weights; or else a transformers model, by folder or hub name."""
    if isinstance(model, Path) and (model.is_file() or (model / DETECTOR_CARD).exists()):
        return CrowdDetector.load(model, short_side)
    return HubDetector(str(model), short_side)
