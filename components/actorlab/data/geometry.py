"""How boxes overlap, and what can be wrong with one."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from actorlab.data.tables import BOX

# A box may reach past the picture's edge, but this far out it must be in pixels.
MAX_COORDINATE = 5


def measure_boxes(boxes: pd.DataFrame) -> dict[str, np.ndarray]:
    """For each box: its furthest coordinate, its shorter side, and whether any of it is in the picture.

    A box in pixels counts as in the picture, so that its reach is its one fault.
    """
    x1, y1, x2, y2 = (boxes[corner].to_numpy(float) for corner in BOX)
    reach = np.fmax(np.fmax(abs(x1), abs(y1)), np.fmax(abs(x2), abs(y2)))
    outside = (x1 >= 1) | (y1 >= 1) | (x2 <= 0) | (y2 <= 0)
    with np.errstate(invalid="ignore"):
        return {
            "max_coordinate": reach,
            "min_side": np.minimum(x2 - x1, y2 - y1),
            "in_picture": ~outside | (reach > MAX_COORDINATE),
        }


def is_valid_box(boxes: pd.DataFrame) -> np.ndarray:
    """Boxes in pixels count as sound here: they are a fault of the whole file, which dropping rows would hide."""
    shape = measure_boxes(boxes)
    return (shape["min_side"] > 0) & shape["in_picture"]


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    width, height = (np.minimum(a[..., n + 2], b[..., n + 2]) - np.maximum(a[..., n], b[..., n]) for n in (0, 1))
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union of (..., 4) boxes, with broadcasting."""
    shared = intersection(a, b)
    return safe_divide(shared, area(a) + area(b) - shared)


def ioa(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The share of `a` that lies in `b`."""
    return safe_divide(intersection(a, b), area(a))


def safe_divide(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """0 where the whole is."""
    return np.divide(part, whole, out=np.zeros_like(part, float), where=whole > 0)


Corners = Sequence[float]


def xywh_to_xyxy(left: float, top: float, width: float, height: float) -> Corners:
    return left, top, left + width, top + height


def bounding_box(points: Sequence[float]) -> Corners:
    """The box around points that are given as x, y, x, y and so on."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def rotated_bounds(corners: Corners, degrees: float, pivot: tuple[float, float] | None = None) -> Corners:
    """The upright box around one in pixels that was rotated clockwise about `pivot`, or else about its centre."""
    if not degrees % 360:
        return corners
    x1, y1, x2, y2 = corners
    x0, y0 = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - x0, y - y0) for x in (x1, x2) for y in (y1, y2)]
    return bounding_box([value for x, y in offsets for value in (x0 + x * cos - y * sin, y0 + x * sin + y * cos)])


def interpolate_box(start: Sequence[float], end: Sequence[float], share: float) -> list[float]:
    """The box that is this share of the way from one to the other."""
    return [a + (b - a) * share for a, b in zip(start, end, strict=True)]
