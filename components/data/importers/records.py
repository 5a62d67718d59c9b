"""For importers that meet their boxes one at a time."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from actorlab.components.data.tables import BOX

PERSON = re.compile(r"(person|pedestrian|ped|human|actor|player)s?", re.IGNORECASE)
REGION = re.compile(r"ignored?|crowd|people|distractor|reflection|static.person|person.on.vehicle", re.IGNORECASE)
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


def glide(start: Corners, end: Corners, share: float) -> Corners:
    """The box that is this share of the way from one to the other."""
    return [a + (b - a) * share for a, b in zip(start, end, strict=True)]
