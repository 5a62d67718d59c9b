"""What a sweep tries, and how soon it gives up on a trial."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator, model_validator

from actorlab.core.section import Section

SearchPoint = dict[str, JsonValue]  # a value for each setting of the space
FULL_PROGRESS = 1000  # a training's progress is told in thousandths, so that trials of any length can be ranked


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]


def format_point(point: Mapping[str, Any]) -> str:
    return " ".join(as_arguments(point))


class SearchRange(Section):
    """Whole numbers if both ends are written as such."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high and, with log, above 0")
        return self

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


SearchAxis = Annotated[
    Annotated[list[JsonValue], Field(min_length=1), Tag("values")] | Annotated[SearchRange, Tag("range")],
    Discriminator(lambda axis: "range" if isinstance(axis, Mapping | SearchRange) else "values"),
]


class SweepSettings(Section):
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
    def _by_dotted_keys(cls, space: Any) -> Any:
        """An argument such as `sweep.space.train.lr=[0.1, 0.2]` arrives nested."""
        if not isinstance(space, Mapping):
            return space
        axes: dict[str, Any] = {}
        for key, axis in space.items():
            nested = isinstance(axis, Mapping) and not axis.keys() & SearchRange.model_fields.keys()
            axes |= {f"{key}.{rest}": one for rest, one in cls._by_dotted_keys(axis).items()} if nested else {key: axis}
        return axes

    @model_validator(mode="after")
    def _a_grid_has_values(self) -> Self:
        if self.search == "grid" and (
            ranges := [key for key, axis in self.space.items() if isinstance(axis, SearchRange)]
        ):
            raise ValueError(f"a grid needs a list of values for {ranges[0]}; a range needs `search: random` or optuna")
        return self

    @property
    def rungs(self) -> list[int]:
        """The progress at which a trial is scored."""
        first = round(self.first_look * FULL_PROGRESS)
        return [
            *(look for power in range(10) if (look := first * self.reduction**power) < FULL_PROGRESS),
            FULL_PROGRESS,
        ]

    @property
    def max_trials(self) -> int:
        return math.prod(len(self.values_of(key)) for key in self.space) if self.search == "grid" else self.trials

    def values_of(self, key: str) -> list[JsonValue]:
        """A setting's values, or the ends of its range."""
        axis = self.space[key]
        return [axis.low, axis.high] if isinstance(axis, SearchRange) else axis

    @property
    def first_point(self) -> SearchPoint:
        return {key: self.values_of(key)[0] for key in self.space}
