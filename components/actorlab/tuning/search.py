"""Which settings to try next. That follows from the trials so far alone, so a search has no state to lose."""

import random
from collections.abc import Collection, Iterator
from itertools import product

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import JsonValue

from actorlab.tuning.ledger import Trial
from actorlab.tuning.settings import Axis, Point, Range, SweepSettings

ASKS = 50  # a small space runs out of points that are new


def next_point(settings: SweepSettings, trials: Collection[Trial], seed: int) -> Point | None:
    """None when the search is over."""
    if settings.search != "grid" and len(trials) >= settings.trials:
        return None
    candidates = _grid(settings, seed) if settings.search == "grid" else _suggestions(settings, trials, seed)
    tried = [trial.point for trial in trials]
    return next((point for point in candidates if point not in tried), None)


def _grid(settings: SweepSettings, seed: int) -> Iterator[Point]:
    """Shuffled: ASHA ranks a trial among those so far, so it would stop few in a grid that gets better and better."""
    rows = list(product(*map(settings.samples, settings.space)))
    random.Random(seed).shuffle(rows)
    return (dict(zip(settings.space, row, strict=True)) for row in rows)


def _suggestions(settings: SweepSettings, trials: Collection[Trial], seed: int) -> Iterator[Point]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space, draw = settings.space, random.Random(f"{seed} {len(trials)}").getrandbits(32)
    distributions = {key: _distribution(axis) for key, axis in space.items()}
    samplers: list[optuna.samplers.BaseSampler] = [optuna.samplers.RandomSampler(draw)]
    if settings.search == "optuna":  # if it will only repeat itself, chance takes over
        samplers.insert(0, optuna.samplers.TPESampler(n_startup_trials=max(3, settings.trials // 3), seed=draw))
    for sampler in samplers:
        study = optuna.create_study(sampler=sampler, direction="maximize")
        for trial in (trial for trial in trials if trial.is_settled):
            params = {key: _encoded(space[key], value) for key, value in trial.point.items()}
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=trial.merit))
        for _ in range(ASKS):
            yield {key: _decoded(space[key], value) for key, value in study.ask(distributions).params.items()}


def _distribution(axis: Axis) -> BaseDistribution:
    """A choice goes by its position, because Optuna takes no list or section as a value."""
    if not isinstance(axis, Range):
        return CategoricalDistribution(range(len(axis)))
    if axis.is_whole:
        return IntDistribution(int(axis.low), int(axis.high), axis.log)
    return FloatDistribution(axis.low, axis.high, axis.log)


def _encoded(axis: Axis, value: JsonValue) -> JsonValue:
    return value if isinstance(axis, Range) else axis.index(value)


def _decoded(axis: Axis, value: float) -> JsonValue:
    if not isinstance(axis, Range):
        return axis[int(value)]
    return value if axis.is_whole else min(max(float(f"{value:.4g}"), axis.low), axis.high)  # short, for params.yaml
