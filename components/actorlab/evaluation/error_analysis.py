"""Error analysis: how much frame-mAP each kind of error costs, and the worst examples of each."""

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

MATCH_IOUS = (0.9, 0.75, 0.5, 0.1)  # the closest boxes are matched first, so that none takes a neighbour


class Mistakes(NamedTuple):
    """A table of boxes for each kind of error, worst first, with the `action` in question and its `score`."""

    false_actions: pd.DataFrame  # an action was predicted that the person does not do
    missed_actions: pd.DataFrame  # the person was detected, but their action was not
    false_boxes: pd.DataFrame
    missed_people: pd.DataFrame


@dataclass(frozen=True)
class ErrorAnalysis:
    """Attributes a model's errors to poor boxes, false boxes, missed people and wrong actions."""

    predictions: Predictions

    def map_losses(self) -> dict[str, float]:
        """Return what fixing each kind of error adds to mAP, once those before it are fixed. They sum to 1 - mAP."""
        predictions, matched = self.predictions, self._matched
        corners = predictions.people[BOX].to_numpy(float, copy=True)
        targets = predictions.truth.boxes[BOX].to_numpy(float)[matched]
        poor = (matched >= 0) & (iou(corners, targets) < max(PROTOCOLS[predictions.protocol].thresholds))
        corners[poor] = targets[poor]
        fixed = replace(predictions, people=predictions.people.assign(**dict(zip(BOX, corners.T, strict=True))))
        steps = predictions, fixed, fixed.subset(slice(None), matched >= 0), fixed.subset(self._is_found, matched >= 0)
        # A class whose people were all missed has nothing left to get wrong.
        levels = [
            np.mean([ap.get(name, 1) for name in predictions.metrics.per_class])
            for ap in (s.metrics.per_class for s in steps)
        ]
        names = "poor_boxes", "false_boxes", "missed_people", "wrong_actions"
        return dict(zip(names, np.diff([*levels, 1]).tolist(), strict=True))

    def mistakes(self, thresholds: dict[str, float]) -> Mistakes:
        """Return the errors of each kind. A class counts as predicted if it scores above its entry in `thresholds`."""
        truth, people, matched = self.predictions.truth, self.predictions.people, self._matched
        scores, labels, on_person = self.predictions.actions, truth.action_matrix(), matched >= 0
        excess = scores - [thresholds.get(name, DEFAULT_THRESHOLD) for name in truth.classes]
        known = truth.labelled_matrix(people) & (on_person & truth.boxes.actions.notna().to_numpy()[matched])[:, None]
        predicted, ignored = (Boxes.from_table(truth.keyframes, table) for table in (people, truth.ignored))
        nobody = ~on_person & (max_overlap(predicted, ignored, ioa) <= 0.5)
        return Mistakes(
            self._worst(people, scores, np.where(known & ~labels[matched], excess, 0)),
            self._worst(people, scores, np.where(known & labels[matched], -excess, 0)),
            self._worst(people, scores, scores * nobody[:, None]),
            self._worst(truth.boxes, 0 * labels, labels * ~self._is_found[:, None] / labels.sum(axis=0).clip(1)),
        )

    def _worst(self, people: pd.DataFrame, scores: np.ndarray, severity: np.ndarray) -> pd.DataFrame:
        """Return each person's worst action, for those who have any with a severity above 0."""
        rows = argsort_descending(severity.max(axis=1))[: (severity > 0).any(axis=1).sum()]
        columns = severity[rows].argmax(axis=1)
        names = np.array(self.predictions.truth.classes, object)[columns]
        return people.iloc[rows][[*KEYFRAME, *BOX]].assign(action=names, score=scores[rows, columns])

    @cached_property
    def _matched(self) -> np.ndarray:
        """For each proposed box, the index of the true person that it is on, or -1."""
        truth, people = self.predictions.truth, self.predictions.people
        true, predicted = (Boxes.from_table(truth.keyframes, table) for table in (truth.boxes, people))
        matched, order = np.full(len(predicted), -1), argsort_descending(people.score.to_numpy(float))
        for threshold in MATCH_IOUS:
            order, free = order[matched[order] < 0], np.setdiff1d(np.arange(len(true)), matched)
            chosen = match(Pairs.of(predicted, true[free], order), len(order), threshold, second_choice=True)
            matched[order[chosen >= 0]] = free[chosen[chosen >= 0]]
        return matched

    @property
    def _is_found(self) -> np.ndarray:
        return np.isin(np.arange(len(self.predictions.truth.boxes)), self._matched)
