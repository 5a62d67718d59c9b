"""Whether a candidate may take the champion's place."""

from typing import NamedTuple

from pydantic import Field

from actorlab.core.section import Section
from actorlab.evaluation.comparison import Comparison
from actorlab.evaluation.predictions import Predictions


class PromoteSettings(Section):
    error_rate: float = Field(
        0.05,
        gt=0,
        le=0.5,
        description="The significance level of the test that a candidate beats the champion: how often a model that is"
        " no better may pass.",
    )
    max_class_drop: float = Field(0.1, ge=0, description="The most AP that any class may lose against the champion.")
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
    name: str
    passed: bool
    found: float | None  # None if the validation videos cannot tell
    limit: float
    words: str


def first_model_checks(candidate: Predictions, settings: PromoteSettings) -> list[GateCheck]:
    found, least = candidate.metrics.map, settings.minimum
    return [
        GateCheck("minimum", found >= least, found, least, f"Frame-mAP is {found:.4f}, and must be {least:g} or more.")
    ]


def challenger_checks(
    candidate: Predictions, champion: Predictions, comparison: Comparison | None, settings: PromoteSettings
) -> list[GateCheck]:
    """Each has answered for the dataset's classes that it knows, and `comparison` is on those that both do."""
    checks = [_beats(comparison, settings), _keeps_every_class(comparison, settings)] if comparison else []
    if lost := [name for name in champion.metrics.per_class if name not in candidate.truth.classes]:
        words = f"It does not know {', '.join(lost)}, which the champion does and the validation videos still have."
        checks.append(GateCheck("lost classes", False, len(lost), 0, words))
    new = [name for name in candidate.truth.classes if name not in champion.truth.classes]
    return checks + [_new_class(name, candidate.metrics.per_class.get(name), settings.minimum) for name in new]


def latency_check(milliseconds: float, budget: float) -> GateCheck:
    words = f"A keyframe takes {milliseconds:.1f} ms, and may take {budget:g}."
    return GateCheck("latency", milliseconds <= budget, milliseconds, budget, words)


def _beats(comparison: Comparison, settings: PromoteSettings) -> GateCheck:
    gain, margin, units = comparison.gain, comparison.margin(settings.error_rate), comparison.bootstrap.units
    before, after = comparison.first.metrics.map, comparison.second.metrics.map
    change = f"On {len(comparison.gains)} shared classes, frame-mAP goes from {before:.4f} to {after:.4f}"
    if margin is None:
        return GateCheck("gain", False, None, 0, f"{change}, but one video or group cannot tell a gain from luck.")
    words = f"{change}: {gain:+.4f}, where more than {margin:+.4f} is beyond luck on {units} videos or groups."
    return GateCheck("gain", gain > margin, gain, margin, words)


def _keeps_every_class(comparison: Comparison, settings: PromoteSettings) -> GateCheck:
    drops, most = {name: -gain for name, gain in comparison.gains.items()}, settings.max_class_drop
    worst = sorted(drops, key=lambda name: -drops[name])
    named = ", ".join(f"{name} loses {drops[name]:.4f}" for name in worst if drops[name] > most)
    words = f"No class may lose more than {most:g} AP, " + (f"but {named}." if named else "and none does.")
    return GateCheck("classes", not named, drops[worst[0]], most, words)


def _new_class(name: str, ap: float | None, least: float) -> GateCheck:
    found = "has no validation label" if ap is None else f"has an AP of {ap:.4f}"
    return GateCheck("new class", (ap or 0) >= least, ap, least, f"The new class {name} {found}, and needs {least:g}.")
