"""Putting the people proposed on one split to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError
from actorlab.core.places import Place, on_disk, writing
from actorlab.core.section import fingerprint
from actorlab.core.spread import Spread
from actorlab.data.dataset import Dataset
from actorlab.evaluation.answers import Answers
from actorlab.evaluation.protocols import FrameProtocol
from actorlab.models.action.backbones.custom import installed_source
from actorlab.models.action.card import ModelCard
from actorlab.models.action.rescoring.rescorer import Effect, Rescorer
from actorlab.models.action.saved import ActionModel, model_hash
from actorlab.video.reader import open_stored


@dataclass(frozen=True)
class Exam:
    truth: Dataset
    scored: list[str]  # the truth's classes that count
    protocol: FrameProtocol
    classes: Sequence[str]  # the model's, which may be more
    people: pd.DataFrame
    entries: Mapping[str, Place]

    def __post_init__(self) -> None:
        if unknown := [name for name in self.scored if name not in self.classes]:
            raise UserError(f"The model does not know {unknown}. Leave them out with evaluate.classes.")
        if not self.truth.of_classes(self.scored).action_matrix().any():
            raise UserError("No action that the model knows is labelled on these keyframes, so nothing can be scored.")

    def chances(self, model: ActionModel, features: Place | None = None, spread: Spread = map) -> np.ndarray:
        return model.chances(self.people, self.entries, self._labelled, features, spread)

    def kept_chances(self, model: Path, kept: Place, features: Place, spread: Spread) -> np.ndarray:
        """They stay in the folder `kept`, so a model runs again only when the people or their videos change."""
        placed = self.people.assign(video=self.people.video.map(lambda video: self.entries[video].name))
        asked = pd.util.hash_pandas_object(placed.join(pd.DataFrame(self._labelled, placed.index)), index=False)
        card = ModelCard.load(model)
        surroundings = installed_source(card.action.backbone, card.blueprint.code), card.full_precision
        place = kept / f"{fingerprint(model_hash(model), surroundings, asked.tolist())}.npy"
        if not place.exists():
            chances = self.chances(ActionModel.load(model), features, spread)
            with writing(place) as draft:
                np.save(draft, chances)
        with on_disk(place) as path:
            return np.load(path)

    def answers(self, chances: np.ndarray, rescorer: Rescorer | None = None) -> tuple[Answers, list[Effect]]:
        """After the rescorer's rules, with what each did. Any strength that it lacks is fitted first."""
        columns, box_scores = [self.classes.index(name) for name in self.scored], self.people.score.to_numpy(float)

        def scored(chances: np.ndarray) -> Answers:
            return Answers(
                self.truth.of_classes(self.scored),
                self.people,
                chances[:, columns] * box_scores[:, None],
                self.protocol,
            )

        if not rescorer or not rescorer.settings.rules:
            return scored(chances), []
        evidence = rescorer.evidence(self.people, lambda video: open_stored(self.entries[video]))
        effects = rescorer.fit(chances, evidence, lambda changed: scored(changed).scores.map)
        return scored(rescorer.apply(chances, evidence)), effects

    @cached_property
    def _labelled(self) -> np.ndarray:
        foreign = ~np.isin(self.classes, self.truth.classes)  # they still take their share of a softmax
        return self.truth.labelled_matrix(self.people, self.classes) | foreign
