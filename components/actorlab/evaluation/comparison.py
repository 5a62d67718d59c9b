"""Two models on the same videos."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from actorlab.evaluation.answers import Answers
from actorlab.evaluation.bootstrap import INTERVAL_TAIL, Bootstrap


@dataclass(frozen=True)
class Comparison:
    """On the classes that both know. A gain is the second model's."""

    first: Answers
    second: Answers
    bootstrap: Bootstrap

    @classmethod
    def of(cls, first: Answers, second: Answers, bootstrap: Bootstrap) -> Comparison | None:
        """None if they share no class that has a true box."""
        shared = [name for name in first.truth.classes if name in second.truth.classes]
        if first.scores.per_class.keys().isdisjoint(shared):
            return None
        return cls(first.of_classes(shared), second.of_classes(shared), bootstrap)

    @property
    def gain(self) -> float:
        return self.second.scores.map - self.first.scores.map

    @property
    def gains(self) -> dict[str, float]:
        before, after = self.first.scores.per_class, self.second.scores.per_class
        return {name: after[name] - before[name] for name in before}

    def margin(self, tail: float = INTERVAL_TAIL) -> float | None:
        return self.bootstrap.margin(self._resampled.mean(axis=1), tail)

    def margins(self) -> dict[str, float | None]:
        return self.bootstrap.margins(self._resampled, self.first.outcomes.truths)

    @cached_property
    def _resampled(self) -> pd.DataFrame:
        weights = self.bootstrap.weights
        return self.second.outcomes.reweighted(weights) - self.first.outcomes.reweighted(weights)
