"""Which answers were right, by class and by video: all that curves, thresholds and intervals need."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from actorlab.data.geometry import share
from actorlab.evaluation.average_precision import AreaRule, average_precision, best_threshold
from actorlab.evaluation.ordering import rows_by_group

UNFITTED_THRESHOLD = 0.5
WEIGHTINGS_AT_ONCE = 50  # a common class of AVA has 45,000 right answers, each with a number for every weighting


class Ranking(NamedTuple):
    """The answers of one class that count, best first."""

    videos: np.ndarray  # as rows of `Outcomes.truths`
    scores: np.ndarray
    right: np.ndarray


@dataclass(frozen=True)
class Outcomes:
    rule: AreaRule
    rankings: dict[str, list[Ranking]]  # of each class that has a true box, at each of the protocol's overlaps
    truths: pd.DataFrame  # how many true boxes each video has of each class

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Recall and precision after each right answer, at the protocol's first overlap."""
        kept = np.flatnonzero(self.rankings[name][0].right) + 1
        found = np.arange(1, len(kept) + 1)
        return found / self.truths[name].sum(), found / kept

    def thresholds(self) -> dict[str, float]:
        """The score above which each class has its best F1. A class that was never found has none."""
        fitted = {
            name: best_threshold(first.scores, first.right, self.truths[name].sum())
            for name, (first, *_) in self.rankings.items()
        }
        return {name: threshold for name, threshold in fitted.items() if threshold is not None}

    def by_video(self) -> pd.Series:
        """Each video's mean AP over the classes that occur in it, if any does."""
        table = np.zeros((len(self.truths), len(self.rankings)))
        for column, (name, rankings) in zip(table.T, self.rankings.items(), strict=True):
            counts = self.truths[name].to_numpy()
            for ranking in rankings:
                rows = rows_by_group(ranking.videos, len(counts))
                for video in np.flatnonzero(counts):
                    column[video] += average_precision(self.rule, ranking.right[rows[video]], counts[video])
            column /= len(rankings)
        return (table.sum(axis=1) / (self.truths > 0).sum(axis=1)).dropna()

    def reweighted(self, weights: np.ndarray) -> pd.DataFrame:
        """(weightings, classes): AP when each video counts as often as `weights`, of (videos, weightings), says.

        It is NaN where no video of a class counts.
        """
        columns = {}
        for name, rankings in self.rankings.items():
            area = np.mean([self._areas(ranking, weights) for ranking in rankings], axis=0)
            truths = self.truths[name].to_numpy() @ weights
            columns[name] = np.where(truths > 0, share(area, truths), np.nan)
        return pd.DataFrame(columns)

    def _areas(self, ranking: Ranking, weights: np.ndarray) -> np.ndarray:
        """Wrong answers matter only by how many each video has between two right ones, so nothing is ranked again."""
        hits = ranking.videos[ranking.right]
        next_hit = ranking.right.cumsum() - ranking.right
        between = sparse.csr_array((np.ones(len(next_hit)), (next_hit, ranking.videos)), (len(hits) + 1, len(weights)))
        parts = np.array_split(weights, 1 + weights.shape[1] // WEIGHTINGS_AT_ONCE, axis=1)
        return np.concatenate([self.rule(part[hits], (between[:-1] @ part).cumsum(axis=0)) for part in parts])
