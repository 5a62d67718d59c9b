"""The promotion gate: the checks that a candidate must pass to become the champion."""

from typing import NamedTuple

from pydantic import Field

from actorlab.core.section import Section
from actorlab.evaluation.comparison import Comparison
from actorlab.evaluation.predictions import Predictions


class PromoteSettings(Section):
    """The `promote` section: the limits of the gate's checks."""

    error_rate: float = Field(
        0.05,
        gt=0,
        le=0.5,
        description="The significance level of the test that a candidate beats the champion: how often a model that is"
        " no better may pass.",
    )
    max_class_drop: float = Field(
        0.1, ge=0, description="The most AP, from 0 to 1, that any class may lose against the champion."
    )
    minimum: float = Field(
        0.1, ge=0, le=1, description="The least frame-mAP of a first champion, and the least AP of each new class."
    )
    max_latency_ms: float | None = Field(
        None,
        gt=0,
        description="The most milliseconds for one keyframe, measured on this machine or a worker. `null` sets no "
        "limit.",
    )


class GateCheck(NamedTuple):
    """The result of one check. These fields are stored with each decision, and printed by `promote --json`."""

    name: str
    passed: bool
    found: float | None  # None if the validation videos cannot measure it
    limit: float
    words: str  # the explanation for the user


def first_model_checks(candidate: Predictions, settings: PromoteSettings) -> list[GateCheck]:
    """Check a candidate when there is no champion yet."""
    found, minimum = candidate.metrics.map, settings.minimum
    words = f"The candidate's frame-mAP is {found:.4f}. A first champion needs at least {minimum:g} (promote.minimum)."
    return [GateCheck("minimum", found >= minimum, found, minimum, words)]


def challenger_checks(
    candidate: Predictions, champion: Predictions, comparison: Comparison | None, settings: PromoteSettings
) -> list[GateCheck]:
    """Check a candidate against the champion.

    Each has predictions for those of the dataset's classes that it knows, and `comparison` is on those that both know.
    """
    checks = [_gain_check(comparison, settings), _class_drop_check(comparison, settings)] if comparison else []
    if lost := [name for name in champion.metrics.per_class if name not in candidate.truth.classes]:
        words = (
            f"The candidate lacks classes that the champion knows and the validation videos have: {', '.join(lost)}. "
            "Train it on them, or retire them by leaving them out of evaluate.classes."
        )
        checks.append(GateCheck("lost classes", False, len(lost), 0, words))
    new = [name for name in candidate.truth.classes if name not in champion.truth.classes]
    return checks + [_new_class_check(name, candidate.metrics.per_class.get(name), settings.minimum) for name in new]


def latency_check(milliseconds: float, budget: float) -> GateCheck:
    """Check the candidate's measured time for one keyframe."""
    words = f"A keyframe takes {milliseconds:.1f} ms. The limit is {budget:g} ms (promote.max_latency_ms)."
    return GateCheck("latency", milliseconds <= budget, milliseconds, budget, words)


def _gain_check(comparison: Comparison, settings: PromoteSettings) -> GateCheck:
    gain, margin = comparison.gain, comparison.margin(settings.error_rate)
    words = (
        f"On the classes that both models know, frame-mAP goes from {comparison.first.metrics.map:.4f} for the "
        f"champion to {comparison.second.metrics.map:.4f} for the candidate. "
    )
    if margin is None:
        words += (
            "The validation split has only one video or group, and a significance test needs at least two. "
            "Add validation videos from other groups."
        )
        return GateCheck("gain", False, None, 0, words)
    test = f"paired bootstrap over {comparison.bootstrap.units} videos or groups, p < {settings.error_rate:g}"
    if gain > margin:
        words += f"The gain of {gain:.4f} is significant, as it is more than {margin:.4f} ({test})."
    else:
        words += f"The gain of {gain:.4f} is too small" if gain > 0 else "The candidate is no better"
        words += f": it must gain more than {margin:.4f} to be significantly better ({test})."
    return GateCheck("gain", gain > margin, gain, margin, words)


def _class_drop_check(comparison: Comparison, settings: PromoteSettings) -> GateCheck:
    drops, limit = {name: -gain for name, gain in comparison.gains.items()}, settings.max_class_drop
    worst = sorted(drops, key=lambda name: -drops[name])
    failing = ", ".join(f"'{name}' by {drops[name]:.4f}" for name in worst if drops[name] > limit)
    rule = f"falls by more than the limit of {limit:g} (promote.max_class_drop)"
    words = f"The AP of some classes {rule}: {failing}." if failing else f"No class's AP {rule}."
    return GateCheck("classes", not failing, drops[worst[0]], limit, words)


def _new_class_check(name: str, ap: float | None, minimum: float) -> GateCheck:
    passed = (ap or 0) >= minimum
    found = "no validation video has a label of it, so its AP is unknown" if ap is None else f"its AP is {ap:.4f}"
    words = (
        f"The candidate adds the class '{name}', and {found}. "
        f"A new class needs an AP of at least {minimum:g} (promote.minimum)."
    )
    if ap is None and not passed:
        words += " Add validation videos in which it is labelled, or leave it out of evaluate.classes."
    return GateCheck("new class", passed, ap, minimum, words)
