"""A sweep's settings: its search space, its search algorithm and its early stopping."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator, model_validator

from actorlab.core.section import Section

SearchPoint = dict[str, JsonValue]  # a value for each setting of the space
FULL_PROGRESS = 1000  # progress is counted in thousandths of a training, so that trials of any length can be ranked
CLIPS_KEY = "train.clips_per_class"  # a sweep over it is a learning curve
DRAW_KEYS = (CLIPS_KEY, "seed")  # these decide which clips are trained on


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    """Turn dotted keys and their values into `key=value` arguments."""
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]


def format_point(point: Mapping[str, Any]) -> str:
    """Return a trial's settings as one line of `key=value` arguments."""
    return " ".join(as_arguments(point))


def without_draw(point: SearchPoint) -> SearchPoint:
    """Leave out the number of clips and the seed, which a sweep varies to measure their effect and not to choose."""
    return {key: value for key, value in point.items() if key not in DRAW_KEYS}


class SearchRange(Section):
    """A range of values to sample from, uniformly or on a log scale."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high and, with log, above 0")
        return self

    @property
    def is_whole(self) -> bool:
        """Whether only integers are sampled, which is so if both ends are written as integers."""
        return isinstance(self.low, int) and isinstance(self.high, int)


SearchAxis = Annotated[
    Annotated[list[JsonValue], Field(min_length=1), Tag("values")] | Annotated[SearchRange, Tag("range")],
    Discriminator(lambda axis: "range" if isinstance(axis, Mapping | SearchRange) else "values"),
]


class SweepSettings(Section):
    """The `sweep` section."""

    space: dict[str, SearchAxis] = Field(
        {"clip.expand": [1.0, 1.5, 2.0, 2.5], "clip.size": [112, 160, 192, 224]},
        min_length=1,
        description="The settings to search, each with a list of values or a range such as `{low: 0.001, high: 0.1, "
        "log: true}`.",
    )
    search: Literal["grid", "random", "optuna"] = Field(
        "grid", description="The search algorithm. `optuna` is Optuna's TPE sampler."
    )
    trials: int = Field(
        16, ge=1, description="The number of trials for `random` and `optuna`. A grid tries every combination."
    )
    first_look: float = Field(
        0.1,
        ge=0.001,
        le=1,
        description="ASHA's first rung: the fraction of its steps after which a trial may first be stopped.",
    )
    reduction: int = Field(
        4,
        ge=2,
        description="ASHA's reduction factor: one trial in this many goes on from each rung, to this many times the "
        "steps.",
    )
    member: str | None = Field(
        None, description="The detector that a sweep of `detector.*` settings trains. `null` uses the first."
    )

    @field_validator("space", mode="before")
    @classmethod
    def _flatten_space(cls, space: Any) -> Any:
        """Restore dotted keys, because an argument such as `sweep.space.train.lr=[0.1, 0.2]` arrives nested."""
        if not isinstance(space, Mapping):
            return space
        axes: dict[str, Any] = {}
        for key, axis in space.items():
            nested = isinstance(axis, Mapping) and not axis.keys() & SearchRange.model_fields.keys()
            axes |= {f"{key}.{rest}": one for rest, one in cls._flatten_space(axis).items()} if nested else {key: axis}
        return axes

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if self.search == "grid" and (
            ranges := [key for key, axis in self.space.items() if isinstance(axis, SearchRange)]
        ):
            raise ValueError(f"a grid needs a list of values for {ranges[0]}; a range needs `search: random` or optuna")
        return self

    @property
    def is_learning_curve(self) -> bool:
        """Whether the sweep varies the number of labelled clips."""
        return CLIPS_KEY in self.space

    @property
    def rungs(self) -> list[int]:
        """The progress, out of `FULL_PROGRESS`, at which a trial is scored and may be stopped."""
        if self.is_learning_curve:  # every point is needed, however low its score
            return [FULL_PROGRESS]
        first = round(self.first_look * FULL_PROGRESS)
        return [
            *(rung for power in range(10) if (rung := first * self.reduction**power) < FULL_PROGRESS),
            FULL_PROGRESS,
        ]

    @property
    def max_trials(self) -> int:
        """The most trials that the sweep can run."""
        return math.prod(len(self.values_of(key)) for key in self.space) if self.search == "grid" else self.trials

    def values_of(self, key: str) -> list[JsonValue]:
        """Return a setting's listed values, or the two ends of its range."""
        axis = self.space[key]
        return [axis.low, axis.high] if isinstance(axis, SearchRange) else axis

    @property
    def first_point(self) -> SearchPoint:
        """The point with the first value of every setting."""
        return {key: self.values_of(key)[0] for key in self.space}
