"""The rules, and what each does to the scores."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from PIL import Image
from pydantic import Field, model_validator
from scipy.special import expit, logit

from actorlab.core.artifacts import content_hash, read_card
from actorlab.core.errors import UserError
from actorlab.core.progress import progress_bar
from actorlab.core.section import Section, fingerprint
from actorlab.data.geometry import intersection
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.evaluation.matching import join_indices
from actorlab.models.pretrained import from_pretrained, from_pretrained_strict, import_transformers
from actorlab.training.hardware import Hardware
from actorlab.video.clips import expand_boxes
from actorlab.video.store import VideoReader


class PlaceRule(Section):
    """Adds `strength`, times the share of a person's footing that is on the place, to an action's log-odds."""

    action: str = Field(description="The class whose score the rule changes.")
    ground: tuple[str, ...] = Field(
        (), description="The scene model's classes that make up the place. Give this or `mask`."
    )
    mask: str | None = Field(None, description="An image file that is painted where the place is.")
    videos: str = Field("*", description="A glob pattern for the names of the videos that the rule applies to.")
    strength: float | None = Field(
        None,
        description="What is added to the action's log-odds for a person who is wholly on the place. `null` fits it on"
        " the validation videos.",
    )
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

    together: str = Field(description="The class that loses score when a person has no neighbour.")
    alone: str = Field(description="The class that gains that score.")
    reach: float = Field(1, ge=0, description="The largest gap between two neighbours, in widths of their boxes.")
    strength: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The fraction of the score that is moved. `null` fits it on the validation videos.",
    )
    candidates: ClassVar = (0, 0.25, 0.5, 0.75, 1)

    @property
    def actions(self) -> tuple[str, ...]:
        return self.together, self.alone

    def __str__(self) -> str:
        return f"{self.together} to {self.alone}"

    def loners(self, people: pd.DataFrame) -> np.ndarray:
        keyframes = people.groupby(KEYFRAME).ngroup().to_numpy()
        boxes = expand_boxes(people[BOX].to_numpy(float), np.array([1 + self.reach, 1]))
        i, j, _ = join_indices(keyframes, keyframes)
        return np.bincount(i[(i != j) & (intersection(boxes[i], boxes[j]) > 0)], minlength=len(people)) == 0

    def applied(self, chances: np.ndarray, columns: list[int], evidence: np.ndarray, strength: float) -> np.ndarray:
        changed, moved = chances.copy(), strength * evidence * chances[:, columns[0]]
        changed[:, columns] = (chances[:, columns] + np.column_stack([-moved, moved])).clip(0, 1)
        return changed


Rule = PlaceRule | CompanyRule


class RescoreSettings(Section):
    places: tuple[PlaceRule, ...] = Field(
        (), description="Rules that raise or lower an action's score by where the person stands."
    )
    company: tuple[CompanyRule, ...] = Field(
        (), description="Rules that move score from a group action to a solo one when nobody is near."
    )
    scene_model: str = Field(
        "openmmlab/upernet-convnext-tiny",
        description="The transformers segmentation model that finds the classes in `ground`.",
    )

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


# JOINED: Gathering each rule's evidence, fitting its strength, and carrying both with a model.

RESCORING_CARD, SCENE_MODEL = "rescoring.json", "scene-model"


class RescoringCard(Section):
    format_version: int = 1
    settings: RescoreSettings


class RuleEffect(NamedTuple):
    rule: str
    strength: float
    people: int  # whom it touches
    before: float
    after: float


def rescoring_fingerprint(settings: RescoreSettings, root: Path) -> str:
    """Changes with the rules, and with the files that they name."""
    names = [rule.mask or settings.scene_model for rule in settings.places]
    return fingerprint(settings, [content_hash(root / name) for name in names if (root / name).exists()])


class Rescorer:
    def __init__(self, settings: RescoreSettings, classes: list[str], root: Path) -> None:
        """The settings' paths start at `root`."""
        self.settings, self._root = settings, root
        self._columns = [columns_of(rule, classes) for rule in settings.rules]
        self._masks = {rule.mask: read_mask(root / rule.mask) for rule in settings.places if rule.mask}
        self._grounds = {rule.ground: self._parser.numbers(rule.ground) for rule in settings.places if rule.ground}

    @classmethod
    def load(cls, folder: Path, classes: list[str]) -> Rescorer:
        return cls(read_card(RescoringCard, folder / RESCORING_CARD).settings, classes, folder)

    def save(self, folder: Path) -> None:
        folder.mkdir()
        names = {mask: f"mask-{number}.png" for number, mask in enumerate(self._masks)}
        for mask, name in names.items():
            Image.fromarray(self._masks[mask]).save(folder / name)
        if self._grounds:
            self._parser.save(folder / SCENE_MODEL)
        places = tuple(rule.model_copy(update={"mask": names.get(rule.mask or "")}) for rule in self.settings.places)
        card = RescoringCard(settings=self.settings.model_copy(update={"places": places, "scene_model": SCENE_MODEL}))
        (folder / RESCORING_CARD).write_text(card.model_dump_json(indent=2), encoding="utf-8")

    def evidence(
        self, people: pd.DataFrame, open_video: Callable[[str], VideoReader], quiet: bool = False
    ) -> list[np.ndarray]:
        """For each rule, how far it applies to each person, from 0 to 1."""
        footing = self._footing(people, open_video, quiet) if self._grounds else None
        places = [self._on_place(rule, people, footing) for rule in self.settings.places]
        return [*places, *(rule.loners(people).astype(float) for rule in self.settings.company)]

    def apply(self, chances: np.ndarray, evidence: list[np.ndarray]) -> np.ndarray:
        for rule, columns, weights in zip(self.settings.rules, self._columns, evidence, strict=True):
            assert rule.strength is not None, "strengths are fitted first"
            chances = rule.applied(chances, columns, weights, rule.strength)
        return chances

    def fit(
        self, chances: np.ndarray, evidence: list[np.ndarray], judge: Callable[[np.ndarray], float]
    ) -> list[RuleEffect]:
        """Give each rule that lacks one the best strength, in turn; of equals, the weakest. Returns what each did."""
        effects, before = [], judge(chances)
        for rule, columns, weights in zip(self.settings.rules, self._columns, evidence, strict=True):
            candidates = rule.candidates if rule.strength is None else [rule.strength]
            results = {one: judge(rule.applied(chances, columns, weights, one)) for one in candidates}
            strength = max(results, key=results.__getitem__)
            effects.append(RuleEffect(str(rule), strength, int((weights > 0).sum()), before, results[strength]))
            chances, before = rule.applied(chances, columns, weights, strength), results[strength]
        self.settings = self.settings.with_strengths([effect.strength for effect in effects])
        return effects

    @cached_property
    def _parser(self) -> SceneParser:
        folder = self._root / self.settings.scene_model
        return SceneParser(str(folder) if folder.is_dir() else self.settings.scene_model)

    def _footing(self, people: pd.DataFrame, open_video: Callable[[str], VideoReader], quiet: bool) -> np.ndarray:
        boxes = people[BOX].to_numpy(float)
        footing = under_feet(np.zeros((1, 1), int), boxes)
        with progress_bar("Parsing scenes", len(people), "person", quiet) as bar:
            for video, rows in people.groupby("video").indices.items():
                moments = people.iloc[rows].groupby("seconds").indices
                for here, picture in zip(moments.values(), open_video(video).rgb_frames(list(moments)), strict=True):
                    footing[rows[here]] = under_feet(self._parser.parse(picture), boxes[rows[here]])
                    bar.update(len(here))
        return footing

    def _on_place(self, rule: PlaceRule, people: pd.DataFrame, footing: np.ndarray | None) -> np.ndarray:
        if rule.mask:
            on = under_feet(self._masks[rule.mask], people[BOX].to_numpy(float))
        else:
            assert footing is not None
            on = np.isin(footing, self._grounds[rule.ground])
        chosen = [video for video in people.video.unique() if rule.covers(video)]
        return on.mean(axis=1) * people.video.isin(chosen).to_numpy()


# JOINED: What people stand on: by a mask that the user drew, or by a segmentation model.

# Points across a box and just below its lower edge, in its own widths and heights. The feet themselves are `person`.
ACROSS, BELOW = np.linspace(0, 1, 5), np.array([1.0, 1.05, 1.1])


def under_feet(plan: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(people, points): the values of a picture-shaped array at each person's footing."""
    x1, y1, x2, y2 = boxes.T[..., None, None]
    rows = ((y1 + (y2 - y1) * BELOW[:, None]) * plan.shape[0]).astype(int).clip(0, plan.shape[0] - 1)
    columns = ((x1 + (x2 - x1) * ACROSS) * plan.shape[1]).astype(int).clip(0, plan.shape[1] - 1)
    return plan[rows, columns].reshape(len(boxes), BELOW.size * ACROSS.size)


def read_mask(path: Path) -> np.ndarray:
    """True where it is painted: opaque, if it has clear parts, and otherwise not black. Any size of the same shape."""
    try:
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGBA"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the mask {path}: {error}") from error
    opaque, brightness = pixels[..., 3] > 0, pixels[..., :3].max(axis=2)
    mask = brightness > brightness.max() // 2 if opaque.all() else opaque
    if mask.all() or not mask.any():
        raise UserError(
            f"The mask {path} marks {'all' if mask.any() else 'none'} of the picture. Paint the place on black."
        )
    return mask


class SceneParser:
    def __init__(self, source: str) -> None:
        transformers = import_transformers()
        self._source, self._device = source, Hardware.detect().device
        self._processor = from_pretrained(transformers.AutoImageProcessor, source)
        self._model = (
            from_pretrained_strict(transformers.AutoModelForSemanticSegmentation, source).to(self._device).eval()
        )

    def numbers(self, names: Iterable[str]) -> list[int]:
        """ADE20K gives a class several names, as in `stairs;steps`. Any of them will do."""
        labels = self._model.config.id2label
        aliases = {
            n: {part.strip().lower() for part in label.replace(",", ";").split(";")} for n, label in labels.items()
        }
        if unknown := [name for name in names if not any(name.lower() in known for known in aliases.values())]:
            raise UserError(f"{self._source} has no class {unknown}. It has: {', '.join(labels.values())}.")
        return [number for number, known in aliases.items() if known & {name.lower() for name in names}]

    @torch.no_grad()
    def parse(self, picture: np.ndarray) -> np.ndarray:
        """Each place's class, on the model's own grid."""
        inputs = self._processor(images=[picture], return_tensors="pt", input_data_format="channels_last")
        return self._model(inputs["pixel_values"].to(self._device)).logits[0].argmax(0).cpu().numpy()

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder)
        self._processor.save_pretrained(folder)
