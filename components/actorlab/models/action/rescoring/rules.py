"""The rules, and what each does to the scores."""

from fnmatch import fnmatchcase
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator
from scipy.special import expit, logit

from actorlab.core.errors import UserError
from actorlab.core.section import Section
from actorlab.data.geometry import intersection
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.evaluation.ordering import pair_up
from actorlab.video.crops import expand


class PlaceRule(Section):
    """Adds `strength`, times the share of a person's footing that is on the place, to an action's log-odds."""

    action: str
    ground: tuple[str, ...] = ()  # classes of the scene model
    mask: str | None = None  # or a picture that is painted where the place is
    videos: str = "*"
    strength: float | None = None
    candidates: ClassVar = (0, 0.5, -0.5, 1, -1, 2, -2, 4, -4, 8, -8)

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if bool(self.ground) == bool(self.mask):
            raise ValueError("a place is either `ground`, a list of the scene model's classes, or `mask`, a picture")
        return self

    @property
    def actions(self) -> tuple[str, ...]:
        return (self.action,)

    def covers(self, video: str) -> bool:
        """Of a whole path, as many of the last parts count as the pattern has."""
        parts = video.split("/")[-1 - self.videos.count("/") :] if video.startswith("/") else [video]
        return fnmatchcase("/".join(parts), self.videos)

    def __str__(self) -> str:
        return f"{self.action} on {self.mask or ', '.join(self.ground)}"

    def applied(self, chances: np.ndarray, columns: list[int], evidence: np.ndarray, strength: float) -> np.ndarray:
        changed = chances.copy()
        changed[:, columns[0]] = expit(logit(chances[:, columns[0]]) + strength * evidence)
        return changed


class CompanyRule(Section):
    """Moves the share `strength` of a lone person's score for `together` to `alone`."""

    together: str
    alone: str
    reach: float = Field(1, ge=0)  # the gap, in widths of their boxes, across which two people are neighbours
    strength: float | None = Field(None, ge=0, le=1)
    candidates: ClassVar = (0, 0.25, 0.5, 0.75, 1)

    @property
    def actions(self) -> tuple[str, ...]:
        return self.together, self.alone

    def __str__(self) -> str:
        return f"{self.together} to {self.alone}"

    def loners(self, people: pd.DataFrame) -> np.ndarray:
        keyframes = people.groupby(KEYFRAME).ngroup().to_numpy()
        boxes = expand(people[BOX].to_numpy(float), np.array([1 + self.reach, 1]))
        i, j, _ = pair_up(keyframes, keyframes)
        return np.bincount(i[(i != j) & (intersection(boxes[i], boxes[j]) > 0)], minlength=len(people)) == 0

    def applied(self, chances: np.ndarray, columns: list[int], evidence: np.ndarray, strength: float) -> np.ndarray:
        changed, moved = chances.copy(), strength * evidence * chances[:, columns[0]]
        changed[:, columns] = (chances[:, columns] + np.column_stack([-moved, moved])).clip(0, 1)
        return changed


Rule = PlaceRule | CompanyRule


class RescoreSettings(Section):
    places: tuple[PlaceRule, ...] = Field((), description="Rules that raise or lower an action by the ground")
    company: tuple[CompanyRule, ...] = Field((), description="Rules that move a score from together to alone")
    scene_model: str = Field("openmmlab/upernet-convnext-tiny", description="A transformers segmentation model")

    @property
    def rules(self) -> list[Rule]:
        return [*self.places, *self.company]

    @property
    def needs_fitting(self) -> bool:
        return any(rule.strength is None for rule in self.rules)

    def with_strengths(self, strengths: list[float]) -> Self:
        rules = [rule.model_copy(update={"strength": one}) for rule, one in zip(self.rules, strengths, strict=True)]
        return self.model_copy(
            update={"places": tuple(rules[: len(self.places)]), "company": tuple(rules[len(self.places) :])}
        )


def columns_of(rule: Rule, classes: list[str]) -> list[int]:
    if unknown := [name for name in rule.actions if name not in classes]:
        raise UserError(f"The rescoring rule `{rule}` names {unknown}, but the classes are {classes}.")
    return [classes.index(name) for name in rule.actions]
