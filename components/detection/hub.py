"""An off-the-shelf person detector from the Hugging Face hub."""

from itertools import islice
from pathlib import Path

import numpy as np
import torch

from actorlab.components.detection.finder import PICTURES_PER_BATCH, SCORE_FLOOR
from actorlab.components.errors import UserError
from actorlab.components.hardware import Hardware
from actorlab.components.hub_models import from_hub, load_whole, quiet_transformers
from actorlab.components.video.reader import Video


class HubDetector:
    def __init__(self, source: str, short_side: int | None = None) -> None:
        """`source` is its name there, or a folder."""
        transformers = quiet_transformers()
        self._processor = from_hub(transformers.AutoImageProcessor, source)
        model = load_whole(transformers.AutoModelForObjectDetection, source)
        self._people = [number for number, name in model.config.id2label.items() if name.lower() == "person"]
        if not self._people:
            raise UserError(f"The detector {source} has no class called person.")
        self._short_side, self._device = short_side, Hardware.find().device
        self._model = model.to(self._device, memory_format=torch.channels_last).eval()

    def detect(self, video: Video, seconds: np.ndarray) -> list[np.ndarray]:
        pictures, found = video.pictures(seconds), []
        while batch := list(islice(pictures, PICTURES_PER_BATCH)):
            found += self._detect(batch)
        return found

    def save(self, folder: Path) -> None:
        self._model.to(memory_format=torch.contiguous_format).save_pretrained(folder)
        self._processor.save_pretrained(folder)

    @torch.no_grad()
    def _detect(self, pictures: list[np.ndarray]) -> list[np.ndarray]:
        side = self._short_side
        size = {"size": {"shortest_edge": side, "longest_edge": 2 * side}} if side else {}
        inputs = self._processor(images=pictures, return_tensors="pt", input_data_format="channels_last", **size)
        outputs = self._model(**inputs.to(self._device))
        found = []
        for result in self._processor.post_process_object_detection(outputs, threshold=SCORE_FLOOR):
            rows = torch.column_stack([result["boxes"].clamp(0, 1), result["scores"]]).cpu().double().numpy()
            rows = rows[np.isin(result["labels"].cpu().numpy(), self._people)]
            found.append(rows[np.argsort(-rows[:, 4], kind="stable")])
        return found
