"""Values that have the right type, but can only be mistakes.

These checks are for params.yaml and the arguments alone. They are not validators of the sections, because a model's
card holds some of those, and a model that was trained with such a value must still open.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from actorlab.tuning.settings import Range

if TYPE_CHECKING:
    from actorlab.config.settings import Settings

MAY_BE_BLANK = "action.interaction.blocks", "action.backbone.options."
# By the end of the key, as a detector's settings occur once for each member.
ABOVE_ZERO = "action.hidden", "clip.test_growth", "train.drop_at"
NO_REPEATS = "action.exclusive", "evaluate.classes", "network.anchor_ratios"
SMALLEST_PICTURE = 16  # as for `test_short_side`


def find_mistakes(settings: Settings) -> Iterator[str]:
    """A line for each mistake, which starts with the setting's key."""
    for key, value in settings.flat().items():
        if not key.startswith(MAY_BE_BLANK):
            yield from (f"{key}: {reason}, not {value!r}" for reason in _faults_of_value(key, value))
    yield from _faults_of_rules(settings)
    if settings.sweep.search == "grid":
        for key, axis in settings.sweep.space.items():
            if not isinstance(axis, Range) and _has_repeats(map(repr, axis)):
                yield f"sweep.space.{key}: a grid should list each value once, not {axis!r}"


def _faults_of_value(key: str, value: Any) -> Iterator[str]:
    items = value if isinstance(value, list) else [value]
    if _has_blank_text(value):
        yield "A name should not be empty"
    if key.endswith(ABOVE_ZERO) and any(item <= 0 for item in items):
        yield "Each number should be greater than 0"
    if key.endswith(NO_REPEATS) and _has_repeats(items):
        yield "Each entry should be listed once"
    if key.endswith("pictures.short_sides") and min(items) < SMALLEST_PICTURE:
        yield f"Each side should be at least {SMALLEST_PICTURE} pixels"
    if key == "action.backbone.temporal_kernels" and any(item < 1 or item % 2 == 0 for item in items):
        yield "Each kernel must be odd and positive"
    if key == "action.exclusive" and len(items) == 1:
        yield "A softmax over one class always gives 1, so it should name at least two"
    if key == "evaluate.classes" and not items:
        yield "It should name at least one class, or be null for all"
    if key == "promote.max_class_drop" and value > 1:
        yield "AP runs from 0 to 1, so it should be at most 1"
    if key == "seed" and value >= 2**64:
        yield "torch needs it to be below 2**64"
    if key == "name" and not any(letter.isalnum() for letter in value):
        yield "It should have a letter or a digit"


def _faults_of_rules(settings: Settings) -> Iterator[str]:
    for number, rule in enumerate(settings.rescore.company):
        if rule.together == rule.alone:
            yield f"rescore.company.{number}: `together` and `alone` should differ, but both are {rule.alone!r}"


def _has_blank_text(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_blank_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not value.strip()


def _has_repeats(items: Iterable[object]) -> bool:
    return any(count > 1 for count in Counter(items).values())
