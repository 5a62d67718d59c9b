"""An off-the-shelf person detector from the Hugging Face hub."""

import hashlib
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field

from actorlab.components.errors import UserError
from actorlab.components.hardware import Hardware
from actorlab.components.section import Section, fingerprint
from actorlab.components.video.reader import StoredVideo

PICTURES_PER_BATCH = 4


class DetectorSettings(Section):
    model: str = Field("facebook/detr-resnet-50", description="A transformers detector: its hub name or its folder")
    short_side: int | None = Field(None, ge=32, description="Of the pictures that it sees; null keeps its own choice")
    threshold: float = Field(0.8, ge=0, lt=1, description="Boxes must score above this")
    max_people: int = Field(100, ge=1, description="The most boxes kept on a keyframe")


class HubDetector:
    def __init__(self, settings: DetectorSettings, folder: Path | None = None) -> None:
        """`folder` holds a saved copy of `settings.model`."""
        import transformers  # here, because it takes seconds and reading the settings does not need it

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        source = str(folder or settings.model)
        try:
            self._processor = transformers.AutoImageProcessor.from_pretrained(source)
            model, report = transformers.AutoModelForObjectDetection.from_pretrained(source, output_loading_info=True)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the detector {source}: {error}") from error
        if report["missing_keys"]:
            raise UserError(f"The detector {source} lacks weights, such as {min(report['missing_keys'])}.")
        self._people = [number for number, name in model.config.id2label.items() if name.lower() == "person"]
        if not self._people:
            raise UserError(f"The detector {source} has no class called person.")
        self._settings, self._device = settings, Hardware.find().device
        self._model = model.to(self._device, memory_format=torch.channels_last).eval()

    def detect(self, video: StoredVideo, seconds: ArrayLike) -> list[np.ndarray]:
        """For each time, rows of fractional x1, y1, x2, y2 and score, best first."""
        pictures, found = video.pictures(seconds), []
        while batch := list(islice(pictures, PICTURES_PER_BATCH)):
            found += self._detect(batch)
        return found

    def save(self, folder: Path) -> None:
        self._model.to(memory_format=torch.contiguous_format).save_pretrained(folder)
        self._processor.save_pretrained(folder)

    @torch.no_grad()
    def _detect(self, pictures: list[np.ndarray]) -> list[np.ndarray]:
        side = self._settings.short_side
        size = {"size": {"shortest_edge": side, "longest_edge": 2 * side}} if side else {}
        inputs = self._processor(images=pictures, return_tensors="pt", input_data_format="channels_last", **size)
        outputs = self._model(**inputs.to(self._device))
        found = []
        for result in self._processor.post_process_object_detection(outputs, threshold=self._settings.threshold):
            rows = torch.column_stack([result["boxes"].clamp(0, 1), result["scores"]]).cpu().double().numpy()
            rows = rows[np.isin(result["labels"].cpu().numpy(), self._people)]
            found.append(rows[np.argsort(-rows[:, 4], kind="stable")[: self._settings.max_people]])
        return found


def detector_identity(settings: DetectorSettings) -> str:
    """Changes with the settings and, for a detector in a folder, with its files."""
    folder = Path(settings.model)
    files = sorted(path for path in folder.glob("*") if path.is_file())
    return fingerprint(settings, [hashlib.sha256(path.read_bytes()).hexdigest() for path in files])
