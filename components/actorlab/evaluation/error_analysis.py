"""Where a model loses its points, and its worst mistakes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from actorlab.data.geometry import ioa, iou
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.evaluation.matching import Boxes, Pairs, argsort_descending, match, max_overlap
from actorlab.evaluation.predictions import DEFAULT_THRESHOLD, Predictions
from actorlab.evaluation.protocols import PROTOCOLS

OVERLAPS = (0.9, 0.75, 0.5, 0.1)  # the closest boxes choose their people first, so that none takes a neighbour


class Mistakes(NamedTuple):
    """Tables of boxes, worst first, with the `action` in question and its `score`."""

    invented: pd.DataFrame  # a person was said to do something that they do not
    overlooked: pd.DataFrame  # a person was found, and their action was not
    false_boxes: pd.DataFrame
    missed: pd.DataFrame


@dataclass(frozen=True)
class ErrorAnalysis:
    answers: Predictions

    def losses(self) -> dict[str, float]:
        """What mending each kind of fault adds to the mAP, once those before it are mended. They sum to 1 - mAP."""
        answers, claims = self.answers, self._claims
        corners = answers.people[BOX].to_numpy(float, copy=True)
        targets = answers.truth.boxes[BOX].to_numpy(float)[claims]
        poor = (claims >= 0) & (iou(corners, targets) < max(PROTOCOLS[answers.protocol].thresholds))
        corners[poor] = targets[poor]
        mended = replace(answers, people=answers.people.assign(**dict(zip(BOX, corners.T, strict=True))))
        steps = answers, mended, mended.part(slice(None), claims >= 0), mended.part(self._is_found, claims >= 0)
        # A class whose people were all missed has nothing left to get wrong.
        levels = [
            np.mean([ap.get(name, 1) for name in answers.metrics.per_class])
            for ap in (s.metrics.per_class for s in steps)
        ]
        names = "poor_boxes", "false_boxes", "missed_people", "wrong_actions"
        return dict(zip(names, np.diff([*levels, 1]).tolist(), strict=True))

    def mistakes(self, thresholds: dict[str, float]) -> Mistakes:
        """`thresholds` has the score above which each class is said to be done."""
        truth, people, claims = self.answers.truth, self.answers.people, self._claims
        scores, does, placed = self.answers.actions, truth.action_matrix(), claims >= 0
        excess = scores - [thresholds.get(name, DEFAULT_THRESHOLD) for name in truth.classes]
        known = truth.labelled_matrix(people) & (placed & truth.boxes.actions.notna().to_numpy()[claims])[:, None]
        found, ignored = (Boxes.from_table(truth.keyframes, table) for table in (people, truth.ignored))
        nobody = ~placed & (max_overlap(found, ignored, ioa) <= 0.5)
        return Mistakes(
            self._worst(people, scores, np.where(known & ~does[claims], excess, 0)),
            self._worst(people, scores, np.where(known & does[claims], -excess, 0)),
            self._worst(people, scores, scores * nobody[:, None]),
            self._worst(truth.boxes, 0 * does, does * ~self._is_found[:, None] / does.sum(axis=0).clip(1)),
        )

    def _worst(self, people: pd.DataFrame, scores: np.ndarray, badness: np.ndarray) -> pd.DataFrame:
        """Each person's worst action, where it is bad at all."""
        rows = argsort_descending(badness.max(axis=1))[: (badness > 0).any(axis=1).sum()]
        columns = badness[rows].argmax(axis=1)
        names = np.array(self.answers.truth.classes, object)[columns]
        return people.iloc[rows][[*KEYFRAME, *BOX]].assign(action=names, score=scores[rows, columns])

    @cached_property
    def _claims(self) -> np.ndarray:
        """For each box, the true person that it is on, or -1."""
        truth, people = self.answers.truth, self.answers.people
        true, found = (Boxes.from_table(truth.keyframes, table) for table in (truth.boxes, people))
        claims, order = np.full(len(found), -1), argsort_descending(people.score.to_numpy(float))
        for least in OVERLAPS:
            order, free = order[claims[order] < 0], np.setdiff1d(np.arange(len(true)), claims)
            chosen = match(Pairs.of(found, true[free], order), len(order), least, second_choice=True)
            claims[order[chosen >= 0]] = free[chosen[chosen >= 0]]
        return claims

    @property
    def _is_found(self) -> np.ndarray:
        return np.isin(np.arange(len(self.answers.truth.boxes)), self._claims)
