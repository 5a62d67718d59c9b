"""For importers that meet their boxes one at a time."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from actorlab.data.tables import BOX

Corners = Sequence[float]


class Record(NamedTuple):
    video: str
    when: float  # a frame from 0, or seconds
    corners: Corners
    place: str  # where it is in its file
    actions: list[str] | None = None  # None: not labelled
    track: int | None = None
    ignore: bool = False


def to_rows(records: Iterable[Record], when: str) -> pd.DataFrame:
    """`when` is "frame" or "seconds"."""
    rows = pd.DataFrame(records, columns=Record._fields).rename(columns={"when": when})
    rows[BOX] = np.array(rows.pop("corners").tolist(), float).reshape(-1, 4)
    return rows


def corners_of(left: float, top: float, width: float, height: float) -> Corners:
    return left, top, left + width, top + height


def around(points: Sequence[float]) -> Corners:
    """The box around points that are given as x, y, x, y and so on."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def rotated(corners: Corners, degrees: float, pivot: tuple[float, float] | None = None) -> Corners:
    """The upright box around one in pixels that was rotated clockwise about `pivot`, or else about its centre."""
    if not degrees % 360:
        return corners
    x1, y1, x2, y2 = corners
    x0, y0 = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - x0, y - y0) for x in (x1, x2) for y in (y1, y2)]
    return around([value for x, y in offsets for value in (x0 + x * cos - y * sin, y0 + x * sin + y * cos)])


def glide(start: Sequence[float], end: Sequence[float], share: float) -> list[float]:
    """The box that is this share of the way from one to the other."""
    return [a + (b - a) * share for a, b in zip(start, end, strict=True)]
