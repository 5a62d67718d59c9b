"""Actors' features by video and time, and the window of them around a keyframe."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from actorlab.models.action.batches import Keyframes


class Windows:
    """Says where each keyframe's first few people lie in a table of features. It holds no features itself."""

    def __init__(self, keyframes: Keyframes, people: int) -> None:
        self._keyframes, self._people = keyframes, people
        self.counts = np.minimum(keyframes.counts, people)
        self.starts = np.cumsum(self.counts) - self.counts
        self._number_of = {name: number for number, name in enumerate(keyframes.videos)}

    def around(self, keyframes: Keyframes, numbers: Sequence[int] | np.ndarray, seconds: int) -> np.ndarray:
        """The table's rows for each of these keyframes, as (keyframes, seconds, people); -1 where there is nobody.

        Each second takes the stored keyframe that is nearest to it, if one is within half a second.
        """
        rows, seats = np.full((len(numbers), seconds, self._people), -1), np.arange(self._people)
        for window, number in zip(rows, numbers, strict=True):
            stored = self._keyframes.of_video(self._number_of.get(keyframes.videos[keyframes.video_of[number]], -1))
            if len(stored):
                wanted = keyframes.seconds[number] + np.arange(seconds) - seconds // 2
                times = self._keyframes.seconds[stored]
                nearest = np.searchsorted((times[1:] + times[:-1]) / 2, wanted)
                early_by = (wanted - times[nearest]).round(6)
                there = ((early_by > -0.5) & (early_by <= 0.5))[:, None] & (seats < self.counts[stored[nearest], None])
                window[there] = (self.starts[stored[nearest], None] + seats)[there]
        return rows


def gathered(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """With zeros for -1."""
    window = np.zeros((*rows.shape, features.shape[1]), np.float32)
    window[rows >= 0] = features[rows[rows >= 0]]
    return window


def best_first(people: pd.DataFrame) -> pd.DataFrame:
    """In order of video and time, with each keyframe's most confident boxes first."""
    return people.sort_values(["video", "seconds", "score"], ascending=[True, True, False], kind="stable")
