"""What every detector can do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from actorlab.core.places import Place
from actorlab.data.tables import BOX
from actorlab.video.reader import Video, open_stored

SCORE_FLOOR = 0.01
PICTURES_PER_BATCH = 4
COLUMNS = ["seconds", *BOX, "score"]


class Finder(Protocol):
    def detect(self, video: Video, seconds: np.ndarray) -> list[np.ndarray]:
        """For each time, rows of fractional x1, y1, x2, y2 and a score above the floor, best first."""

    def save(self, folder: Path) -> None: ...


def as_table(seconds: np.ndarray, found: list[np.ndarray]) -> pd.DataFrame:
    times = np.repeat(seconds, [len(rows) for rows in found])
    return pd.DataFrame(np.column_stack([times, np.concatenate([np.empty((0, 5)), *found])]), columns=COLUMNS)


def people_on(finder: Finder, keyframes: pd.DataFrame, entries: Mapping[str, Place]) -> list[pd.DataFrame]:
    """A table for each video."""
    times = {video: seconds.to_numpy() for video, seconds in keyframes.groupby("video").seconds}
    return [
        as_table(seconds, finder.detect(open_stored(entries[video]), seconds)).assign(video=video)
        for video, seconds in times.items()
    ]
