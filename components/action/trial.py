"""A model's answers for the people proposed on one split, and how they score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.components.action.features import Spread
from actorlab.components.action.rescoring.rescorer import Effect, Rescorer
from actorlab.components.action.saved import ActionModel
from actorlab.components.data.dataset import Dataset
from actorlab.components.data.tables import BOX
from actorlab.components.errors import UserError
from actorlab.components.metrics.frame_map import frame_map
from actorlab.components.metrics.matching import area
from actorlab.components.metrics.protocols import FrameProtocol, Scores

# Context-Aware RCNN's bands: the largest share of the picture that a box in each may cover.
SIZES = {"extra small": 0.0811, "small": 0.1711, "medium": 0.2924, "large": 0.472, "extra large": 1}


class Trial:
    def __init__(self, truth: Dataset, scored: list[str], protocol: FrameProtocol, classes: Sequence[str]) -> None:
        """`scored` are the dataset's classes that count. `classes` are the model's, which may be more."""
        if unknown := [name for name in scored if name not in classes]:
            raise UserError(f"The model does not know {unknown}. Leave them out with evaluate.classes.")
        self._whole, self.truth, self._protocol = truth, truth.of_classes(scored), protocol
        self._classes, self._columns = list(classes), [classes.index(name) for name in scored]
        if not self.truth.action_matrix().any():
            raise UserError("No action is labelled on these keyframes, so there is nothing to score.")

    def run(
        self,
        model: ActionModel,
        people: pd.DataFrame,
        entries: Mapping[str, Path],
        kept: Path | None = None,
        spread: Spread = map,
    ) -> None:
        foreign = ~np.isin(self._classes, self._whole.classes)  # they still take their share of a softmax
        labelled = self._whole.labelled_matrix(people.video, self._classes) | foreign
        self._people, self._entries = people, entries
        self._chances = model.chances(people, entries, labelled, kept, spread)

    def rescore(self, rescorer: Rescorer) -> list[Effect]:
        """Apply its rules, first fitting any strength that it lacks."""
        if not rescorer.settings.rules:
            return []
        evidence = rescorer.evidence(self._people, self._entries)
        effects = rescorer.fit(self._chances, evidence, lambda chances: self._score(self.truth, chances).map)
        self._chances = rescorer.apply(self._chances, evidence)
        return effects

    def scores(self) -> Scores:
        return self._score(self.truth, self._chances)

    def by_size(self) -> dict[str, dict[str, float]]:
        """As in the paper, true and proposed boxes alike are divided by their own size."""
        true, found = (
            np.searchsorted(list(SIZES.values()), area(table[BOX].to_numpy(float).clip(0, 1)))
            for table in (self.truth.boxes, self._people)
        )
        parts = {
            name: (replace(self.truth, boxes=self.truth.boxes[true == n]), found == n) for n, name in enumerate(SIZES)
        }
        return {
            name: {"people": len(part.boxes), "map": self._score(part, self._chances, rows).map}
            for name, (part, rows) in parts.items()
            if part.action_matrix().any()
        }

    def _score(self, truth: Dataset, chances: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Scores:
        people = self._people[rows]
        return frame_map(
            truth, people, chances[rows][:, self._columns] * people.score.to_numpy(float)[:, None], self._protocol
        )
