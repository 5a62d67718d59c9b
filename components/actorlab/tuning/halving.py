"""ASHA, as Li et al. (2020) give it: a trial stops at each look, and goes on only once it is among the best there.

Ray's own scheduler decides at once, by the few trials before, and so lets many more of the early ones go on.
"""

from collections.abc import Collection

from actorlab.tuning.ledger import Trial
from actorlab.tuning.search import next_point
from actorlab.tuning.settings import SweepSettings


def next_trial(settings: SweepSettings, trials: Collection[Trial], seed: int) -> Trial | None:
    """The one to train to its next look. None if that depends on those that are running, or if the sweep is over."""
    if trial := _promoted(settings, trials, at_least=0):
        return trial
    if (point := next_point(settings, trials, seed)) is not None:
        return Trial(number=len(trials), point=point)
    # However few reached a look, the best goes on, so that there is a winner.
    return None if any(trial.status == "running" for trial in trials) else _promoted(settings, trials, at_least=1)


def _promoted(settings: SweepSettings, trials: Collection[Trial], at_least: int) -> Trial | None:
    for look in reversed(range(len(settings.looks) - 1)):
        there = [trial for trial in trials if len(trial.readings) > look and trial.status != "failed"]
        there.sort(key=lambda trial: -trial.readings[look].score)
        for trial in there[: max(at_least, len(there) // settings.reduction)]:
            if trial.status == "stopped" and len(trial.readings) == look + 1:
                return trial
    return None
