"""An off-the-shelf person detector from the Hugging Face hub."""

from functools import reduce
from itertools import islice
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actorlab.core.errors import UserError
from actorlab.core.hardware import Hardware
from actorlab.models.detection.finder import PICTURES_PER_BATCH, SCORE_FLOOR
from actorlab.models.hub_models import from_hub, load_whole, quiet_transformers
from actorlab.video.reader import Video


class HubDetector:
    def __init__(self, source: str, short_side: int | None = None) -> None:
        """`source` is its name there, or a folder."""
        transformers = quiet_transformers()
        self.processor = from_hub(transformers.AutoImageProcessor, source)
        model = load_whole(transformers.AutoModelForObjectDetection, source)
        self._people = [number for number, name in model.config.id2label.items() if name.lower() == "person"]
        if not self._people:
            raise UserError(f"The detector {source} has no class called person.")
        own_size = {name: side for name, side in dict(self.processor.size).items() if side}
        self.size = {"shortest_edge": short_side, "longest_edge": 2 * short_side} if short_side else own_size
        self._device = Hardware.find().device
        self.model = model.to(self._device, memory_format=torch.channels_last).eval()

    def detect(self, video: Video, seconds: np.ndarray) -> list[np.ndarray]:
        pictures, found = video.pictures(seconds), []
        while batch := list(islice(pictures, PICTURES_PER_BATCH)):
            found += self._detect(batch)
        return found

    def save(self, folder: Path) -> None:
        self.model.to(memory_format=torch.contiguous_format).save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def people_in(self, outputs: Any, floor: float | Tensor) -> list[Tensor]:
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
        return [rows.cpu().double().numpy() for rows in self.people_in(outputs, SCORE_FLOOR)]
