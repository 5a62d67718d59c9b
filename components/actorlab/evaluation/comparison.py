"""How far a score would move on other videos of the same kind."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from actorlab.evaluation.predictions import Predictions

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


# JOINED: Two models on the same videos.


@dataclass(frozen=True)
class Comparison:
    """On the classes that both know. A gain is the second model's."""

    first: Predictions
    second: Predictions
    bootstrap: Bootstrap

    @classmethod
    def of(cls, first: Predictions, second: Predictions, bootstrap: Bootstrap) -> Comparison | None:
        """None if they share no class that has a true box."""
        shared = [name for name in first.truth.classes if name in second.truth.classes]
        if first.metrics.per_class.keys().isdisjoint(shared):
            return None
        return cls(first.of_classes(shared), second.of_classes(shared), bootstrap)

    @property
    def gain(self) -> float:
        return self.second.metrics.map - self.first.metrics.map

    @property
    def gains(self) -> dict[str, float]:
        before, after = self.first.metrics.per_class, self.second.metrics.per_class
        return {name: after[name] - before[name] for name in before}

    def margin(self, tail: float = INTERVAL_TAIL) -> float | None:
        return self.bootstrap.margin(self._resampled.mean(axis=1), tail)

    def margins(self) -> dict[str, float | None]:
        return self.bootstrap.margins(self._resampled, self.first.matches.truths)

    @cached_property
    def _resampled(self) -> pd.DataFrame:
        weights = self.bootstrap.weights
        return self.second.matches.reweighted(weights) - self.first.matches.reweighted(weights)
