"""What people stand on: by a mask that the user drew, or by a segmentation model."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from actorlab.core.errors import UserError
from actorlab.core.hardware import Hardware
from actorlab.models.hub_models import from_hub, load_whole, quiet_transformers

# Points across a box and just below its lower edge, in its own widths and heights. The feet themselves are `person`.
ACROSS, BELOW = np.linspace(0, 1, 5), np.array([1.0, 1.05, 1.1])


def under_feet(plan: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(people, points): the values of a picture-shaped array at each person's footing."""
    x1, y1, x2, y2 = boxes.T[..., None, None]
    rows = ((y1 + (y2 - y1) * BELOW[:, None]) * plan.shape[0]).astype(int).clip(0, plan.shape[0] - 1)
    columns = ((x1 + (x2 - x1) * ACROSS) * plan.shape[1]).astype(int).clip(0, plan.shape[1] - 1)
    return plan[rows, columns].reshape(len(boxes), BELOW.size * ACROSS.size)


def read_mask(path: Path) -> np.ndarray:
    """True where it is painted: opaque, if it has clear parts, and otherwise not black. Any size of the same shape."""
    try:
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGBA"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the mask {path}: {error}") from error
    opaque, brightness = pixels[..., 3] > 0, pixels[..., :3].max(axis=2)
    mask = brightness > brightness.max() // 2 if opaque.all() else opaque
    if mask.all() or not mask.any():
        raise UserError(
            f"The mask {path} marks {'all' if mask.any() else 'none'} of the picture. Paint the place on black."
        )
    return mask


class SceneParser:
    def __init__(self, source: str) -> None:
        transformers = quiet_transformers()
        self._source, self._device = source, Hardware.find().device
        self._processor = from_hub(transformers.AutoImageProcessor, source)
        self._model = load_whole(transformers.AutoModelForSemanticSegmentation, source).to(self._device).eval()

    def numbers(self, names: Iterable[str]) -> list[int]:
        """ADE20K gives a class several names, as in `stairs;steps`. Any of them will do."""
        labels = self._model.config.id2label
        aliases = {
            n: {part.strip().lower() for part in label.replace(",", ";").split(";")} for n, label in labels.items()
        }
        if unknown := [name for name in names if not any(name.lower() in known for known in aliases.values())]:
            raise UserError(f"{self._source} has no class {unknown}. It has: {', '.join(labels.values())}.")
        return [number for number, known in aliases.items() if known & {name.lower() for name in names}]

    @torch.no_grad()
    def parse(self, picture: np.ndarray) -> np.ndarray:
        """Each place's class, on the model's own grid."""
        inputs = self._processor(images=[picture], return_tensors="pt", input_data_format="channels_last")
        return self._model(inputs["pixel_values"].to(self._device)).logits[0].argmax(0).cpu().numpy()

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder)
        self._processor.save_pretrained(folder)
