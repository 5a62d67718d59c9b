"""Rescoring rules, which adjust a model's probabilities by where people stand and by who is near them."""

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

from actorlab.core.artifacts import content_hash, read_card, write_card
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

RESCORING_CARD, SCENE_MODEL_DIR = "rescoring.json", "scene-model"
# Where the ground is sampled: across a box and just below it, in box widths and heights. The feet would be `person`.
ACROSS, BELOW = np.linspace(0, 1, 5), np.array([1.0, 1.05, 1.1])


class PlaceRule(Section):
    """Adds `strength` to an action's log-odds, times the fraction of the ground under a person that is the place."""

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
        """The classes that the rule changes."""
        return (self.action,)

    def covers(self, video: str) -> bool:
        """Tell whether `videos` matches a name, or as many trailing parts of an absolute path as the pattern has."""
        parts = video.split("/")[-1 - self.videos.count("/") :] if video.startswith("/") else [video]
        return fnmatchcase("/".join(parts), self.videos)

    def __str__(self) -> str:
        return f"{self.action} on {self.mask or ', '.join(self.ground)}"

    def apply(self, probabilities: np.ndarray, columns: list[int], evidence: np.ndarray, strength: float) -> np.ndarray:
        """Return adjusted probabilities of (people, classes). `evidence` is (people,), from 0 to 1."""
        changed = probabilities.copy()
        changed[:, columns[0]] = expit(logit(probabilities[:, columns[0]]) + strength * evidence)
        return changed


class CompanyRule(Section):
    """Moves the fraction `strength` of a lone person's probability from `together` to `alone`."""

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
        """The classes that the rule changes."""
        return self.together, self.alone

    def __str__(self) -> str:
        return f"{self.together} to {self.alone}"

    def is_alone(self, people: pd.DataFrame) -> np.ndarray:
        """Tell, for each box, whether no other box on its keyframe is within reach."""
        keyframes = people.groupby(KEYFRAME).ngroup().to_numpy()
        boxes = expand_boxes(people[BOX].to_numpy(float), np.array([1 + self.reach, 1]))
        i, j, _ = join_indices(keyframes, keyframes)
        return np.bincount(i[(i != j) & (intersection(boxes[i], boxes[j]) > 0)], minlength=len(people)) == 0

    def apply(self, probabilities: np.ndarray, columns: list[int], evidence: np.ndarray, strength: float) -> np.ndarray:
        """Return adjusted probabilities of (people, classes). `evidence` is (people,), and 1 for a lone person."""
        changed, moved = probabilities.copy(), strength * evidence * probabilities[:, columns[0]]
        changed[:, columns] = (probabilities[:, columns] + np.column_stack([-moved, moved])).clip(0, 1)
        return changed


Rule = PlaceRule | CompanyRule


class RescoreSettings(Section):
    """The `rescore` settings."""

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
        """All rules, in the order in which they are applied."""
        return [*self.places, *self.company]

    @property
    def needs_fitting(self) -> bool:
        """Whether any rule has no strength yet."""
        return any(rule.strength is None for rule in self.rules)

    def with_strengths(self, strengths: list[float]) -> Self:
        """Return a copy with these strengths, one for each of `rules`."""
        rules = [rule.model_copy(update={"strength": one}) for rule, one in zip(self.rules, strengths, strict=True)]
        return self.model_copy(
            update={"places": tuple(rules[: len(self.places)]), "company": tuple(rules[len(self.places) :])}
        )


class RescoringCard(Section):
    """The rules that are stored with a model, as `rescoring.json`."""

    format_version: int = 1
    settings: RescoreSettings


class RuleEffect(NamedTuple):
    """What one rule did to the metric."""

    rule: str
    strength: float
    people: int  # the number of people that it applies to
    before: float  # the metric without and with the rule
    after: float


class Rescorer:
    """Gathers the rules' evidence, fits their strengths and applies them. Paths are relative to `root`."""

    def __init__(self, settings: RescoreSettings, classes: list[str], root: Path) -> None:
        self.settings, self._root = settings, root
        self._columns = [_class_columns(rule, classes) for rule in settings.rules]
        self._masks = {rule.mask: read_mask(root / rule.mask) for rule in settings.places if rule.mask}
        self._grounds = {rule.ground: self._segmenter.class_ids(rule.ground) for rule in settings.places if rule.ground}

    @classmethod
    def load(cls, folder: Path, classes: list[str]) -> Rescorer:
        """Load a folder that `save` wrote."""
        return cls(read_card(RescoringCard, folder / RESCORING_CARD).settings, classes, folder)

    def save(self, folder: Path) -> None:
        """Write the rules to a new folder, with their masks and their segmentation model."""
        folder.mkdir()
        names = {mask: f"mask-{number}.png" for number, mask in enumerate(self._masks)}
        for mask, name in names.items():
            Image.fromarray(self._masks[mask]).save(folder / name)
        if self._grounds:
            self._segmenter.save(folder / SCENE_MODEL_DIR)
        places = tuple(rule.model_copy(update={"mask": names.get(rule.mask or "")}) for rule in self.settings.places)
        card = RescoringCard(
            settings=self.settings.model_copy(update={"places": places, "scene_model": SCENE_MODEL_DIR})
        )
        write_card(card, folder / RESCORING_CARD)

    def evidence(
        self, people: pd.DataFrame, open_video: Callable[[str], VideoReader], quiet: bool = False
    ) -> list[np.ndarray]:
        """Return an array of (people,) for each rule, which says how far it applies to each person, from 0 to 1."""
        ground = self._ground_classes(people, open_video, quiet) if self._grounds else None
        places = [self._fraction_on_place(rule, people, ground) for rule in self.settings.places]
        return [*places, *(rule.is_alone(people).astype(float) for rule in self.settings.company)]

    def apply(self, probabilities: np.ndarray, evidence: list[np.ndarray]) -> np.ndarray:
        """Apply all rules in turn to probabilities of (people, classes)."""
        for rule, columns, weights in zip(self.settings.rules, self._columns, evidence, strict=True):
            assert rule.strength is not None, "strengths are fitted first"
            probabilities = rule.apply(probabilities, columns, weights, rule.strength)
        return probabilities

    def fit(
        self, probabilities: np.ndarray, evidence: list[np.ndarray], metric: Callable[[np.ndarray], float]
    ) -> list[RuleEffect]:
        """Fit the missing strengths in turn to maximise `metric`, and return each rule's effect.

        Of equally good strengths, the weakest is chosen.
        """
        effects, before = [], metric(probabilities)
        for rule, columns, weights in zip(self.settings.rules, self._columns, evidence, strict=True):
            candidates = rule.candidates if rule.strength is None else [rule.strength]
            results = {one: metric(rule.apply(probabilities, columns, weights, one)) for one in candidates}
            strength = max(results, key=results.__getitem__)
            effects.append(RuleEffect(str(rule), strength, int((weights > 0).sum()), before, results[strength]))
            probabilities, before = rule.apply(probabilities, columns, weights, strength), results[strength]
        self.settings = self.settings.with_strengths([effect.strength for effect in effects])
        return effects

    @cached_property
    def _segmenter(self) -> SceneSegmenter:
        folder = self._root / self.settings.scene_model
        return SceneSegmenter(str(folder) if folder.is_dir() else self.settings.scene_model)

    def _ground_classes(
        self, people: pd.DataFrame, open_video: Callable[[str], VideoReader], quiet: bool
    ) -> np.ndarray:
        boxes = people[BOX].to_numpy(float)
        ground = _sample_ground(np.zeros((1, 1), int), boxes)
        with progress_bar("Segmenting scenes", len(people), "person", quiet) as bar:
            for video, rows in people.groupby("video").indices.items():
                keyframes = people.iloc[rows].groupby("seconds").indices
                pictures = open_video(video).rgb_frames(list(keyframes))
                for here, picture in zip(keyframes.values(), pictures, strict=True):
                    ground[rows[here]] = _sample_ground(self._segmenter.segment(picture), boxes[rows[here]])
                    bar.update(len(here))
        return ground

    def _fraction_on_place(self, rule: PlaceRule, people: pd.DataFrame, ground: np.ndarray | None) -> np.ndarray:
        if rule.mask:
            on = _sample_ground(self._masks[rule.mask], people[BOX].to_numpy(float))
        else:
            assert ground is not None
            on = np.isin(ground, self._grounds[rule.ground])
        chosen = [video for video in people.video.unique() if rule.covers(video)]
        return on.mean(axis=1) * people.video.isin(chosen).to_numpy()


class SceneSegmenter:
    """A transformers semantic segmentation model, which says what the ground is."""

    def __init__(self, source: str) -> None:
        transformers = import_transformers()
        self._source, self._device = source, Hardware.detect().device
        self._processor = from_pretrained(transformers.AutoImageProcessor, source)
        model = from_pretrained_strict(transformers.AutoModelForSemanticSegmentation, source)
        self._model = model.to(self._device).eval()

    def class_ids(self, names: Iterable[str]) -> list[int]:
        """Look up classes by name. ADE20K gives a class several names, as in `stairs;steps`, and any will do."""
        labels = self._model.config.id2label
        aliases = {
            n: {part.strip().lower() for part in label.replace(",", ";").split(";")} for n, label in labels.items()
        }
        if unknown := [name for name in names if not any(name.lower() in known for known in aliases.values())]:
            raise UserError(f"{self._source} has no class {unknown}. It has: {', '.join(labels.values())}.")
        return [number for number, known in aliases.items() if known & {name.lower() for name in names}]

    @torch.no_grad()
    def segment(self, picture: np.ndarray) -> np.ndarray:
        """Return the class ids of an RGB picture of (height, width, 3), on the model's own grid of (rows, columns)."""
        inputs = self._processor(images=[picture], return_tensors="pt", input_data_format="channels_last")
        return self._model(inputs["pixel_values"].to(self._device)).logits[0].argmax(0).cpu().numpy()

    def save(self, folder: Path) -> None:
        """Write the model and its image processor to a folder."""
        self._model.save_pretrained(folder)
        self._processor.save_pretrained(folder)


def rescoring_fingerprint(settings: RescoreSettings, root: Path) -> str:
    """Hash the rules and the files that they name."""
    names = [rule.mask or settings.scene_model for rule in settings.places]
    return fingerprint(settings, [content_hash(root / name) for name in names if (root / name).exists()])


def read_mask(path: Path) -> np.ndarray:
    """Read a mask as bool (height, width). It may have any size with the video's aspect ratio.

    The place is what is opaque, if the picture has transparent parts, and otherwise what is bright.
    """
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


def _sample_ground(label_map: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Sample a map of (rows, columns) under each box's feet, and return (people, points)."""
    x1, y1, x2, y2 = boxes.T[..., None, None]
    rows = ((y1 + (y2 - y1) * BELOW[:, None]) * label_map.shape[0]).astype(int).clip(0, label_map.shape[0] - 1)
    columns = ((x1 + (x2 - x1) * ACROSS) * label_map.shape[1]).astype(int).clip(0, label_map.shape[1] - 1)
    return label_map[rows, columns].reshape(len(boxes), BELOW.size * ACROSS.size)


def _class_columns(rule: Rule, classes: list[str]) -> list[int]:
    if unknown := [name for name in rule.actions if name not in classes]:
        raise UserError(f"The rescoring rule `{rule}` names {unknown}, but the classes are {classes}.")
    return [classes.index(name) for name in rule.actions]
