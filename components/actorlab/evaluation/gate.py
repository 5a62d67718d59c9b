"""Whether a candidate may take the champion's place."""

from typing import NamedTuple

from pydantic import Field

from actorlab.core.section import Section
from actorlab.evaluation.answers import Answers
from actorlab.evaluation.comparison import Comparison


class PromoteSettings(Section):
    error_rate: float = Field(0.05, gt=0, le=0.5, description="How often a model that is no better may pass by luck")
    max_class_drop: float = Field(0.1, ge=0, description="The most AP that any class may lose")
    minimum: float = Field(0.1, ge=0, le=1, description="The mAP of a first model, and the AP of each new class")
    max_latency_ms: float | None = Field(None, gt=0, description="For a keyframe, on this machine or a worker")


class Check(NamedTuple):
    name: str
    passed: bool
    found: float | None  # None if the validation videos cannot tell
    limit: float
    words: str


def first_model_checks(candidate: Answers, settings: PromoteSettings) -> list[Check]:
    found, least = candidate.scores.map, settings.minimum
    return [Check("minimum", found >= least, found, least, f"Frame-mAP is {found:.4f}, and must be {least:g} or more.")]


def successor_checks(
    candidate: Answers, champion: Answers, comparison: Comparison | None, settings: PromoteSettings
) -> list[Check]:
    """Each has answered for the dataset's classes that it knows, and `comparison` is on those that both do."""
    checks = [_beats(comparison, settings), _keeps_every_class(comparison, settings)] if comparison else []
    if lost := [name for name in champion.scores.per_class if name not in candidate.truth.classes]:
        words = f"It does not know {', '.join(lost)}, which the champion does and the validation videos still have."
        checks.append(Check("lost classes", False, len(lost), 0, words))
    new = [name for name in candidate.truth.classes if name not in champion.truth.classes]
    return checks + [_new_class(name, candidate.scores.per_class.get(name), settings.minimum) for name in new]


def latency_check(milliseconds: float, budget: float) -> Check:
    words = f"A keyframe takes {milliseconds:.1f} ms, and may take {budget:g}."
    return Check("latency", milliseconds <= budget, milliseconds, budget, words)


def _beats(comparison: Comparison, settings: PromoteSettings) -> Check:
    gain, margin, units = comparison.gain, comparison.margin(settings.error_rate), comparison.bootstrap.units
    before, after = comparison.first.scores.map, comparison.second.scores.map
    change = f"On {len(comparison.gains)} shared classes, frame-mAP goes from {before:.4f} to {after:.4f}"
    if margin is None:
        return Check("gain", False, None, 0, f"{change}, but one video or group cannot tell a gain from luck.")
    words = f"{change}: {gain:+.4f}, where more than {margin:+.4f} is beyond luck on {units} videos or groups."
    return Check("gain", gain > margin, gain, margin, words)


def _keeps_every_class(comparison: Comparison, settings: PromoteSettings) -> Check:
    drops, most = {name: -gain for name, gain in comparison.gains.items()}, settings.max_class_drop
    worst = sorted(drops, key=lambda name: -drops[name])
    named = ", ".join(f"{name} loses {drops[name]:.4f}" for name in worst if drops[name] > most)
    words = f"No class may lose more than {most:g} AP, " + (f"but {named}." if named else "and none does.")
    return Check("classes", not named, drops[worst[0]], most, words)


def _new_class(name: str, ap: float | None, least: float) -> Check:
    found = "has no validation label" if ap is None else f"has an AP of {ap:.4f}"
    return Check("new class", (ap or 0) >= least, ap, least, f"The new class {name} {found}, and needs {least:g}.")
