"""One of our detectors on disk: safetensors weights, and a card that says how to use them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from actorlab.core.errors import UserError
from actorlab.core.hardware import Hardware
from actorlab.core.section import Section
from actorlab.models.detection.finder import PICTURES_PER_BATCH, SCORE_FLOOR
from actorlab.models.detection.pictures import PictureSettings
from actorlab.models.detection.rcnn.settings import NetworkSettings
from actorlab.models.weights import Tensors, read_card, read_weights, save_model
from actorlab.video.ingest import StoreSettings
from actorlab.video.reader import Video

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


def read_detector(path: Path) -> tuple[Tensors, DetectorCard]:
    """From a folder of ours, or a file that CrowdDet or torchvision released."""
    from actorlab.models.detection.rcnn.released import TORCHVISION_LONG_SIDE, read_released

    if path.is_dir():
        if not (path / DETECTOR_CARD).is_file():
            raise UserError(f"{path} is not one member's folder: it lacks {DETECTOR_CARD}.")
        return read_weights(path), read_card(DetectorCard, path / DETECTOR_CARD)
    tensors, network = read_released(path)
    pictures = (
        PictureSettings(max_long_side=TORCHVISION_LONG_SIDE) if network.torchvision_geometry else PictureSettings()
    )
    return tensors, DetectorCard(network=network, pictures=pictures)


def in_picture(pixels: Tensor, height: int, width: int) -> Tensor:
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
        from actorlab.models.detection.rcnn.network import CascadeRCNN
        from actorlab.models.detection.rcnn.released import start_from

        tensors, card = read_detector(path)
        if short_side:
            longest = card.pictures.max_long_side * short_side // card.pictures.test_short_side
            pictures = card.pictures.model_copy(update={"test_short_side": short_side, "max_long_side": longest})
            card = card.model_copy(update={"pictures": pictures})
        network = CascadeRCNN(card.network, download=False)
        hardware = Hardware.find("fp32" if card.full_precision else "auto")
        start_from(network, tensors, card.network, path)
        return cls(card, network.to(hardware.device).eval(), hardware)

    def detect(self, video: Video, seconds: np.ndarray) -> list[np.ndarray]:
        found = []
        for first in range(0, len(seconds), PICTURES_PER_BATCH):
            pictures = self.card.pictures.read(video, seconds[first : first + PICTURES_PER_BATCH])
            with self.hardware.autocast():
                batch = self.network.detect(torch.from_numpy(pictures).to(self.hardware.device), SCORE_FLOOR)
            found += [in_picture(pixels.cpu().double(), *pictures.shape[1:3]).numpy() for pixels in batch]
        return found

    def save(self, folder: Path) -> None:
        save_model(self.network, self.card, DETECTOR_CARD, folder)
