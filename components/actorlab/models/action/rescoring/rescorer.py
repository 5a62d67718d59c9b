"""Gathering each rule's evidence, fitting its strength, and carrying both with a model."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from actorlab.core.progress import progress_bar
from actorlab.core.section import Section, fingerprint
from actorlab.data.tables import BOX
from actorlab.models.action.rescoring.ground import SceneParser, read_mask, under_feet
from actorlab.models.action.rescoring.rules import PlaceRule, RescoreSettings, columns_of
from actorlab.models.weights import content_hash, read_card
from actorlab.video.reader import Video

RESCORING_CARD, SCENE_MODEL = "rescoring.json", "scene-model"


class RescoringCard(Section):
    format_version: int = 1
    settings: RescoreSettings


class Effect(NamedTuple):
    rule: str
    strength: float
    people: int  # whom it touches
    before: float
    after: float


def identity_of(settings: RescoreSettings, root: Path) -> str:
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
        self, people: pd.DataFrame, open_video: Callable[[str], Video], quiet: bool = False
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
    ) -> list[Effect]:
        """Give each rule that lacks one the best strength, in turn; of equals, the weakest. Returns what each did."""
        effects, before = [], judge(chances)
        for rule, columns, weights in zip(self.settings.rules, self._columns, evidence, strict=True):
            candidates = rule.candidates if rule.strength is None else [rule.strength]
            results = {one: judge(rule.applied(chances, columns, weights, one)) for one in candidates}
            strength = max(results, key=results.__getitem__)
            effects.append(Effect(str(rule), strength, int((weights > 0).sum()), before, results[strength]))
            chances, before = rule.applied(chances, columns, weights, strength), results[strength]
        self.settings = self.settings.with_strengths([effect.strength for effect in effects])
        return effects

    @cached_property
    def _parser(self) -> SceneParser:
        folder = self._root / self.settings.scene_model
        return SceneParser(str(folder) if folder.is_dir() else self.settings.scene_model)

    def _footing(self, people: pd.DataFrame, open_video: Callable[[str], Video], quiet: bool) -> np.ndarray:
        boxes = people[BOX].to_numpy(float)
        footing = under_feet(np.zeros((1, 1), int), boxes)
        with progress_bar("Parsing scenes", len(people), "person", quiet) as bar:
            for video, rows in people.groupby("video").indices.items():
                moments = people.iloc[rows].groupby("seconds").indices
                for here, picture in zip(moments.values(), open_video(video).pictures(list(moments)), strict=True):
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
