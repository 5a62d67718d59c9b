"""How boxes overlap, and what can be wrong with one."""

import numpy as np
import pandas as pd

from actorlab.data.tables import BOX

# A box may reach past the picture's edge, but this far out it must be in pixels.
FURTHEST_REACH = 5


def measure(boxes: pd.DataFrame) -> dict[str, np.ndarray]:
    """For each box: its furthest coordinate, its shorter side, and whether any of it is in the picture.

    A box in pixels counts as in the picture, so that its reach is its one fault.
    """
    x1, y1, x2, y2 = (boxes[corner].to_numpy(float) for corner in BOX)
    reach = np.fmax(np.fmax(abs(x1), abs(y1)), np.fmax(abs(x2), abs(y2)))
    outside = (x1 >= 1) | (y1 >= 1) | (x2 <= 0) | (y2 <= 0)
    with np.errstate(invalid="ignore"):
        return {
            "reach": reach,
            "extent": np.minimum(x2 - x1, y2 - y1),
            "in_picture": ~outside | (reach > FURTHEST_REACH),
        }


def is_sound(boxes: pd.DataFrame) -> np.ndarray:
    """Boxes in pixels count as sound here: they are a fault of the whole file, which dropping rows would hide."""
    shape = measure(boxes)
    return (shape["extent"] > 0) & shape["in_picture"]


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    width, height = (np.minimum(a[..., n + 2], b[..., n + 2]) - np.maximum(a[..., n], b[..., n]) for n in (0, 1))
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union of (..., 4) boxes, with broadcasting."""
    shared = intersection(a, b)
    return share(shared, area(a) + area(b) - shared)


def inside(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The share of `a` that lies in `b`."""
    return share(intersection(a, b), area(a))


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """0 where the whole is."""
    return np.divide(part, whole, out=np.zeros_like(part, float), where=whole > 0)
