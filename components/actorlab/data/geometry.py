"""Box geometry: overlaps, validity and conversions. A box is x1, y1, x2, y2."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from actorlab.data.tables import BOX

# A box in fractions may reach past the picture's edge, but a coordinate above this must be in pixels.
MAX_COORDINATE = 5
SAME_PERSON_IOU = 0.5  # two labelled boxes that overlap this much are one person

Corners = Sequence[float]  # x1, y1, x2, y2


def area(boxes: np.ndarray) -> np.ndarray:
    """Return the areas (...) of boxes (..., 4)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the areas (...) that boxes (..., 4) have in common, with broadcasting."""
    width, height = (np.minimum(a[..., n + 2], b[..., n + 2]) - np.maximum(a[..., n], b[..., n]) for n in (0, 1))
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection over union (...) of boxes (..., 4), with broadcasting."""
    common = intersection(a, b)
    return safe_divide(common, area(a) + area(b) - common)


def ioa(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection over the area of `a` (...), for boxes (..., 4), with broadcasting."""
    return safe_divide(intersection(a, b), area(a))


def safe_divide(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divide elementwise, giving 0 where `whole` is not positive."""
    return np.divide(part, whole, out=np.zeros_like(part, float), where=whole > 0)


def measure_boxes(boxes: pd.DataFrame) -> dict[str, np.ndarray]:
    """Measure a table of boxes in fractions, giving `max_coordinate`, `min_side` and `in_picture`, each (boxes,).

    A box in pixels counts as in the picture, so that it is reported only for its units.
    """
    x1, y1, x2, y2 = (boxes[corner].to_numpy(float) for corner in BOX)
    largest = np.fmax(np.fmax(abs(x1), abs(y1)), np.fmax(abs(x2), abs(y2)))
    outside = (x1 >= 1) | (y1 >= 1) | (x2 <= 0) | (y2 <= 0)
    with np.errstate(invalid="ignore"):
        return {
            "max_coordinate": largest,
            "min_side": np.minimum(x2 - x1, y2 - y1),
            "in_picture": ~outside | (largest > MAX_COORDINATE),
        }


def is_valid_box(boxes: pd.DataFrame) -> np.ndarray:
    """Return a mask (boxes,) of the boxes that have an area and are at least partly in the picture.

    Boxes in pixels pass, because wrong units are a fault of the whole file, which dropping rows would hide.
    """
    measures = measure_boxes(boxes)
    return (measures["min_side"] > 0) & measures["in_picture"]


def xywh_to_xyxy(left: float, top: float, width: float, height: float) -> Corners:
    """Convert a top left corner and a size to two corners."""
    return left, top, left + width, top + height


def bounding_box(points: Sequence[float]) -> Corners:
    """Return the box around points that are given as x, y, x, y and so on."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def rotated_bounds(corners: Corners, degrees: float, pivot: tuple[float, float] | None = None) -> Corners:
    """Return the upright box around a box in pixels, rotated clockwise about `pivot` or else its centre."""
    if not degrees % 360:
        return corners
    x1, y1, x2, y2 = corners
    x0, y0 = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - x0, y - y0) for x in (x1, x2) for y in (y1, y2)]
    return bounding_box([value for x, y in offsets for value in (x0 + x * cos - y * sin, y0 + x * sin + y * cos)])


def interpolate_box(start: Sequence[float], end: Sequence[float], fraction: float) -> list[float]:
    """Interpolate linearly between two boxes."""
    return [a + (b - a) * fraction for a, b in zip(start, end, strict=True)]
