"""A learning curve: the scores of a sweep over `train.clips_per_class`, with the seeds of each point together."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from pydantic import JsonValue

from actorlab.tuning.settings import CLIPS_KEY, SweepSettings, format_point, without_draw
from actorlab.tuning.trial_store import Trial, TrialStore


@dataclass(frozen=True)
class CurvePoint:
    """The finished trials that differ only in their seed."""

    line: str  # the other swept settings, as arguments
    clips: float  # for each class; infinite for all of them
    trials: list[Trial]

    @property
    def scores(self) -> list[float]:
        """The score of each seed."""
        return [trial.latest.score for trial in self.trials]

    @property
    def mean(self) -> float:
        """The mean score over the seeds."""
        return fmean(self.scores)


def clip_count(value: JsonValue) -> float:
    """Return a value of `train.clips_per_class` as a number, which is infinite for `null`."""
    assert isinstance(value, int | float | str | None)
    return math.inf if value is None else float(value)


def curve_points(trials: Iterable[Trial]) -> list[CurvePoint]:
    """Group the finished trials into points, in the order of their lines and then of their clips."""
    groups = defaultdict(list)
    for trial in trials:
        if trial.status == "finished":
            groups[format_point(without_draw(trial.point)), clip_count(trial.point[CLIPS_KEY])].append(trial)
    return [CurvePoint(line, clips, groups[line, clips]) for line, clips in sorted(groups)]


def sweep_winner(settings: SweepSettings, store: TrialStore) -> Trial | None:
    """Return a sweep's best trial, or None if none has finished.

    In a learning curve, it is the best trial of the point that has the most clips and, of those, the best mean.
    """
    if not settings.is_learning_curve or store.winner is None:
        return store.winner
    points = curve_points(store.trials.values())
    best = max(points, key=lambda point: (point.clips, point.mean, -point.trials[0].latest.gflops))
    return max(best.trials, key=lambda trial: trial.latest.score)
