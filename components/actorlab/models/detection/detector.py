"""Person detectors behind one interface: our Cascade R-CNN, and object detectors from the Hugging Face hub."""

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

if TYPE_CHECKING:  # torchvision takes two seconds to import, so it is imported only when a network is built
    from actorlab.models.detection.rcnn.network import CascadeRCNN

MIN_SCORE = 0.01
PICTURES_PER_BATCH = 4
DETECTION_COLUMNS = ["seconds", *BOX, "score"]
DETECTOR_CARD = "detector.json"


class PersonDetector(Protocol):
    """A model that finds the people on frames of a video."""

    def detect(self, video: VideoReader, seconds: np.ndarray) -> list[np.ndarray]:
        """Return an array of (people, 5) for each time, sorted by descending score.

        A row is x1, y1, x2, y2 as fractions of the picture, and a score above `MIN_SCORE`.
        """

    def save(self, folder: Path) -> None:
        """Write the detector to a folder that `load_detector` can read."""


def load_detector(model: Path | str, short_side: int | None) -> PersonDetector:
    """Load a detector from a trained member's folder, a file of released weights, or a transformers model.

    A transformers model is named by its folder or its name on the hub. `short_side` overrides the input size.
    """
    if isinstance(model, Path) and (model.is_file() or (model / DETECTOR_CARD).exists()):
        return CrowdDetector.load(model, short_side)
    return HubDetector(str(model), short_side)


class DetectorCard(Section):
    """The file beside a detector's weights that says how to build and run it."""

    format_version: int = 1
    network: NetworkSettings
    pictures: PictureSettings = PictureSettings()
    store: StoreSettings = StoreSettings()
    full_precision: bool = False  # if false, it runs in bf16 on hardware that supports it
    threshold: float = 0.5  # the score threshold when it runs alone; training chooses it on the validation split
    training_videos: tuple[str, ...] = ()  # content ids, including those that its starting weights were trained on


@dataclass(frozen=True)
class CrowdDetector:
    """A `PersonDetector` that runs our Cascade R-CNN with set prediction."""

    card: DetectorCard
    network: CascadeRCNN
    hardware: Hardware

    @classmethod
    def load(cls, path: Path, short_side: int | None = None) -> CrowdDetector:
        """Load what `read_detector` reads onto the best device. `short_side` overrides the test size."""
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
        """Return (people, 5) rows of a fractional box and a score for each time, best first."""
        detections = []
        for first in range(0, len(seconds), PICTURES_PER_BATCH):
            pictures = self.card.pictures.read(video, seconds[first : first + PICTURES_PER_BATCH])
            with self.hardware.autocast():
                batch = self.network.detect(torch.from_numpy(pictures).to(self.hardware.device), MIN_SCORE)
            detections += [to_fractional_boxes(pixels.cpu().double(), *pictures.shape[1:3]).numpy() for pixels in batch]
        return detections

    def save(self, folder: Path) -> None:
        """Write the weights as safetensors, with the card."""
        save_model(self.network, self.card, DETECTOR_CARD, folder)


class HubDetector:
    """A `PersonDetector` that runs a transformers object detector, and keeps only its class `person`."""

    def __init__(self, source: str, short_side: int | None = None) -> None:
        """Load the model from `source`, which is a name on the Hugging Face hub or a folder."""
        transformers = import_transformers()
        self.processor = from_pretrained(transformers.AutoImageProcessor, source)
        model = from_pretrained_strict(transformers.AutoModelForObjectDetection, source)
        self._person_ids = [label for label, name in model.config.id2label.items() if name.lower() == "person"]
        if not self._person_ids:
            raise UserError(f"The detector {source} has no class called person. Choose a model that detects people.")
        own_size = {name: side for name, side in dict(self.processor.size).items() if side}
        self.size = {"shortest_edge": short_side, "longest_edge": 2 * short_side} if short_side else own_size
        self._device = Hardware.detect().device
        self.model = model.to(self._device, memory_format=torch.channels_last).eval()

    def detect(self, video: VideoReader, seconds: np.ndarray) -> list[np.ndarray]:
        """Return (people, 5) rows of a fractional box and a score for each time, best first."""
        pictures, detections = video.rgb_frames(seconds), []
        while batch := list(islice(pictures, PICTURES_PER_BATCH)):
            detections += self._detect(batch)
        return detections

    def save(self, folder: Path) -> None:
        """Write the model and its image processor in transformers' format."""
        self.model.to(memory_format=torch.contiguous_format).save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def postprocess(self, outputs: Any, min_score: float | Tensor) -> list[Tensor]:
        """Convert the model's outputs to each picture's (people, 5) rows of a fractional box and a score.

        The rows are sorted by descending score.
        """
        detections = []
        for result in self.processor.post_process_object_detection(outputs, threshold=min_score):
            rows = torch.cat([result["boxes"].clamp(0, 1), result["scores"][:, None]], dim=1)
            rows = rows[reduce(or_, (result["labels"] == label for label in self._person_ids))]
            detections.append(rows[rows[:, 4].argsort(descending=True, stable=True)])
        return detections

    @torch.no_grad()
    def _detect(self, pictures: list[np.ndarray]) -> list[np.ndarray]:
        inputs = self.processor(images=pictures, return_tensors="pt", input_data_format="channels_last", size=self.size)
        outputs = self.model(**inputs.to(self._device))
        return [rows.cpu().double().numpy() for rows in self.postprocess(outputs, MIN_SCORE)]


def read_detector(path: Path) -> tuple[StateDict, DetectorCard]:
    """Read the weights and the card from a trained detector's folder, or from CrowdDet's or torchvision's file."""
    from actorlab.models.detection.rcnn.converters import TORCHVISION_LONG_SIDE, convert_detector_checkpoint

    if path.is_dir():
        if not (path / DETECTOR_CARD).is_file():
            raise UserError(f"{path} is not the folder of a trained detector, because it has no {DETECTOR_CARD}.")
        return read_weights(path), read_card(DetectorCard, path / DETECTOR_CARD)
    tensors, network = convert_detector_checkpoint(path)
    pictures = (
        PictureSettings(max_long_side=TORCHVISION_LONG_SIDE) if network.torchvision_geometry else PictureSettings()
    )
    return tensors, DetectorCard(network=network, pictures=pictures)


def detections_table(seconds: np.ndarray, detections: list[np.ndarray]) -> pd.DataFrame:
    """Join one video's per-frame detections into a table with `DETECTION_COLUMNS`."""
    times = np.repeat(seconds, [len(rows) for rows in detections])
    return pd.DataFrame(
        np.column_stack([times, np.concatenate([np.empty((0, 5)), *detections])]), columns=DETECTION_COLUMNS
    )


def detect_on_keyframes(
    detector: PersonDetector, keyframes: pd.DataFrame, entries: Mapping[str, StoragePath]
) -> list[pd.DataFrame]:
    """Run a detector on these keyframes of the clip store, and return one table of detections for each video."""
    times = {video: seconds.to_numpy() for video, seconds in keyframes.groupby("video").seconds}
    return [
        detections_table(seconds, detector.detect(open_stored(entries[video]), seconds)).assign(video=video)
        for video, seconds in times.items()
    ]


def to_fractional_boxes(pixels: Tensor, height: int, width: int) -> Tensor:
    """Convert (people, 5) rows of a pixel box and a score to fractions of the picture.

    Boxes are clipped to the picture, and those that lie wholly outside it are dropped.
    """
    x1, y1, x2, y2, scores = pixels.unbind(1)
    rows = torch.stack([x1 / width, y1 / height, x2 / width, y2 / height, scores], dim=1).clamp(0, 1)
    return rows[(rows[:, 0] < rows[:, 2]) & (rows[:, 1] < rows[:, 3])]
