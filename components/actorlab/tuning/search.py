"""Choosing a sweep's next trial. The choice depends only on the trials so far, so there is no other state to save.

Early stopping is ASHA as in Li et al. (2020): a trial pauses at each rung, and is promoted once it is among the best
there. Ray's own scheduler decides at once from the few earlier trials, and so promotes many more of the early ones.
"""

import random
from collections.abc import Collection, Iterator
from itertools import product

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import JsonValue

from actorlab.tuning.settings import SearchAxis, SearchPoint, SearchRange, SweepSettings
from actorlab.tuning.trial_store import Trial

MAX_SUGGESTIONS = 50  # for each sampler, since a small space runs out of new points


def next_trial(settings: SweepSettings, trials: Collection[Trial], seed: int) -> Trial | None:
    """Return the trial to train to its next rung, or None if the sweep is over or must wait for running trials."""
    if trial := _promoted(settings, trials, at_least=0):
        return trial
    if (point := next_point(settings, trials, seed)) is not None:
        return Trial(number=len(trials), point=point)
    # However few trials reached a rung, the best is promoted, so that there is a winner.
    return None if any(trial.status == "running" for trial in trials) else _promoted(settings, trials, at_least=1)


def _promoted(settings: SweepSettings, trials: Collection[Trial], at_least: int) -> Trial | None:
    for rung in reversed(range(len(settings.rungs) - 1)):
        reached = [trial for trial in trials if len(trial.readings) > rung and trial.status != "failed"]
        reached.sort(key=lambda trial: -trial.readings[rung].score)
        for trial in reached[: max(at_least, len(reached) // settings.reduction)]:
            if trial.status == "stopped" and len(trial.readings) == rung + 1:
                return trial
    return None


def next_point(settings: SweepSettings, trials: Collection[Trial], seed: int) -> SearchPoint | None:
    """Return the settings of a new trial, or None if the search is over."""
    if settings.search != "grid" and len(trials) >= settings.trials:
        return None
    candidates = _grid(settings, seed) if settings.search == "grid" else _suggestions(settings, trials, seed)
    tried = [trial.point for trial in trials]
    return next((point for point in candidates if point not in tried), None)


def _grid(settings: SweepSettings, seed: int) -> Iterator[SearchPoint]:
    """Yield the grid shuffled. ASHA ranks a trial among those so far, so it would stop few in an improving order."""
    rows = list(product(*map(settings.values_of, settings.space)))
    random.Random(seed).shuffle(rows)
    return (dict(zip(settings.space, row, strict=True)) for row in rows)


def _suggestions(settings: SweepSettings, trials: Collection[Trial], seed: int) -> Iterator[SearchPoint]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space, draw = settings.space, random.Random(f"{seed} {len(trials)}").getrandbits(32)
    distributions = {key: _distribution(axis) for key, axis in space.items()}
    samplers: list[optuna.samplers.BaseSampler] = [optuna.samplers.RandomSampler(draw)]
    if settings.search == "optuna":  # random search takes over if TPE only repeats itself
        samplers.insert(0, optuna.samplers.TPESampler(n_startup_trials=max(3, settings.trials // 3), seed=draw))
    for sampler in samplers:
        study = optuna.create_study(sampler=sampler, direction="maximize")
        for trial in (trial for trial in trials if trial.has_result):
            params = {key: _encoded(space[key], value) for key, value in trial.point.items()}
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=distributions, value=trial.objective)
            )
        for _ in range(MAX_SUGGESTIONS):
            yield {key: _decoded(space[key], value) for key, value in study.ask(distributions).params.items()}


def _distribution(axis: SearchAxis) -> BaseDistribution:
    """Return Optuna's distribution. A choice is encoded by its index, as Optuna takes no list or mapping as a value."""
    if not isinstance(axis, SearchRange):
        return CategoricalDistribution(range(len(axis)))
    if axis.is_whole:
        return IntDistribution(int(axis.low), int(axis.high), axis.log)
    return FloatDistribution(axis.low, axis.high, axis.log)


def _encoded(axis: SearchAxis, value: JsonValue) -> JsonValue:
    return value if isinstance(axis, SearchRange) else axis.index(value)


def _decoded(axis: SearchAxis, value: float) -> JsonValue:
    if not isinstance(axis, SearchRange):
        return axis[int(value)]
    return value if axis.is_whole else min(max(float(f"{value:.4g}"), axis.low), axis.high)  # short, for params.yaml
