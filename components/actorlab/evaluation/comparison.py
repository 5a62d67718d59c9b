"""Comparing two models on the same videos, with confidence intervals from a paired bootstrap."""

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
class Comparison:
    """Two models' predictions on the classes that both know. A gain is the second's AP minus the first's."""

    first: Predictions
    second: Predictions
    bootstrap: Bootstrap

    @classmethod
    def of(cls, first: Predictions, second: Predictions, bootstrap: Bootstrap) -> Comparison | None:
        """Compare two models on their shared classes. Return None if none of those has a true box."""
        shared = [name for name in first.truth.classes if name in second.truth.classes]
        if first.metrics.per_class.keys().isdisjoint(shared):
            return None
        return cls(first.of_classes(shared), second.of_classes(shared), bootstrap)

    @property
    def gain(self) -> float:
        """The difference in frame-mAP."""
        return self.second.metrics.map - self.first.metrics.map

    @property
    def gains(self) -> dict[str, float]:
        """The difference in each class's AP."""
        before, after = self.first.metrics.per_class, self.second.metrics.per_class
        return {name: after[name] - before[name] for name in before}

    def margin(self, tail: float = INTERVAL_TAIL) -> float | None:
        """Return the margin of error of `gain`. A larger gain is significant at the one-sided level `tail`."""
        return self.bootstrap.margin(self._resampled.mean(axis=1), tail)

    def margins(self) -> dict[str, float | None]:
        """Return the 95% margin of error of each class's gain."""
        return self.bootstrap.margins(self._resampled, self.first.matches.true_counts)

    @cached_property
    def _resampled(self) -> pd.DataFrame:
        weights = self.bootstrap.weights
        return self.second.matches.reweighted(weights) - self.first.matches.reweighted(weights)


@dataclass(frozen=True)
class Bootstrap:
    """Resamples of a split's videos.

    Whole units, which are videos or groups, are drawn, because the errors within one are correlated.
    """

    unit_of: np.ndarray  # (videos,): each video's unit
    weights: np.ndarray  # (videos, resamples): how often each video is drawn

    @classmethod
    def of(cls, units: pd.Series) -> Bootstrap:
        """Draw the resamples, given each video's unit. Two models that share a bootstrap are compared in pairs."""
        unit_of, names = pd.factorize(units)
        draws = np.random.default_rng(0).multinomial(len(names), np.full(len(names), 1 / len(names)), RESAMPLES)
        return cls(unit_of, draws.T[unit_of].astype(float))

    @property
    def units(self) -> int:
        """The number of units."""
        return int(self.unit_of.max()) + 1

    def margin(
        self, resampled: pd.Series, tail: float = INTERVAL_TAIL, videos: np.ndarray | slice = slice(None)
    ) -> float | None:
        """Return a metric's margin of error from its resampled values, or None if there is only one unit.

        The metric exceeds its true value by more than the margin with probability `tail`. The margin is the resamples'
        standard deviation times Student's t, because their percentiles are too narrow with few units. For a class's AP,
        `videos` selects those that have the class, and only their units count.
        """
        units = len(np.unique(self.unit_of[videos]))
        if units < 2:
            return None
        return float(resampled.std() * math.sqrt(units / (units - 1)) * stdtrit(units - 1, 1 - tail))

    def margins(self, resampled: pd.DataFrame, true_counts: pd.DataFrame) -> dict[str, float | None]:
        """Return each class's 95% margin of error. `true_counts` has the true boxes of (videos, classes)."""
        return {name: self.margin(resampled[name], videos=true_counts[name].to_numpy() > 0) for name in resampled}
