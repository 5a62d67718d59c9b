"""How far a score would move on other videos of the same kind."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

RESAMPLES = 1000
INTERVAL_TAIL = 0.025  # on each side, for 95%


@dataclass(frozen=True)
class Bootstrap:
    """Draws whole units, because a video's keyframes, and a group's videos, go right or wrong together."""

    unit_of: np.ndarray  # each video
    weights: np.ndarray  # (videos, resamples): how often each video is drawn

    @classmethod
    def of(cls, units: pd.Series) -> Bootstrap:
        """`units` names each video's. Two models that share a bootstrap are compared in pairs."""
        unit_of, names = pd.factorize(units)
        draws = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), RESAMPLES)
        return cls(unit_of, draws.T[unit_of].astype(float))

    @property
    def units(self) -> int:
        return int(self.unit_of.max()) + 1

    def margin(
        self, resampled: pd.Series, tail: float = INTERVAL_TAIL, videos: np.ndarray | slice = slice(None)
    ) -> float | None:
        """By luck alone, a figure is more than this above the truth with the chance `tail`. None for a single unit.

        It is the resamples' deviation times Student's t. Their percentiles would be too narrow with few units.
        A class's figure rests only on the `videos` that have it.
        """
        units = len(np.unique(self.unit_of[videos]))
        if units < 2:
            return None
        return float(resampled.std() * math.sqrt(units / (units - 1)) * stdtrit(units - 1, 1 - tail))

    def margins(self, resampled: pd.DataFrame, truths: pd.DataFrame) -> dict[str, float | None]:
        """Of each class. `truths` has each video's count of it."""
        return {name: self.margin(resampled[name], videos=truths[name].to_numpy() > 0) for name in resampled}
