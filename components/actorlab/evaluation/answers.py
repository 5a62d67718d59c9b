"""A model's answers on one split, and how they score as a whole and in slices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from actorlab.data.dataset import Dataset
from actorlab.data.geometry import area
from actorlab.data.tables import BOX, keyframe_numbers
from actorlab.evaluation.frame_map import judge_people
from actorlab.evaluation.outcomes import Outcomes, Ranking
from actorlab.evaluation.protocols import PROTOCOLS, FrameProtocol, Judgement, Scores

# Context-Aware RCNN's bands: the largest share of the picture that a box may cover, and the most people on a keyframe.
SIZES = {"extra small": 0.0811, "small": 0.1711, "medium": 0.2924, "large": 0.472, "extra large": 1.0}
CROWDS = {"1": 1, "2 to 3": 3, "4 to 5": 5, "6 to 7": 7, "8 to 9": 9, "10 or more": np.inf}

Slices = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Answers:
    truth: Dataset
    people: pd.DataFrame  # boxes on its keyframes, with their scores
    actions: np.ndarray  # (people, the truth's classes): the scores of their actions
    protocol: FrameProtocol

    @cached_property
    def scores(self) -> Scores:
        return self._judged[0].scores()

    @cached_property
    def outcomes(self) -> Outcomes:
        (judgement, person_of, scores), truth = self._judged, self.truth
        video_of = pd.Index(truth.videos.video).get_indexer(self.people.video)
        rankings = {
            name: [Ranking(video_of[person_of[rows]], scores[rows], right) for rows, right in judgement.ranked(name)]
            for name in self.scores.per_class
        }
        counts = pd.DataFrame(truth.action_matrix(), columns=truth.classes).groupby(truth.boxes.video.to_numpy()).sum()
        return Outcomes(PROTOCOLS[self.protocol].area, rankings, counts.reindex(truth.videos.video, fill_value=0))

    def of_classes(self, names: Sequence[str]) -> Answers:
        columns = [self.truth.classes.index(name) for name in names]
        return replace(self, truth=self.truth.of_classes(names), actions=self.actions[:, columns])

    def part(self, true: np.ndarray | slice, found: np.ndarray | slice) -> Answers:
        """With these rows of the true boxes, and these of the people."""
        truth = replace(self.truth, boxes=self.truth.boxes[true])
        return replace(self, truth=truth, people=self.people[found], actions=self.actions[found])

    def by_size(self) -> Slices:
        """As in the paper, true and proposed boxes alike are divided by their own size."""
        true, found = (area(table[BOX].to_numpy(float).clip(0, 1)) for table in (self.truth.boxes, self.people))
        return self._slices(SIZES, true, found)

    def by_crowd(self) -> Slices:
        """By how many people the keyframe really has."""
        keyframes = self.truth.keyframes
        true, found = (keyframe_numbers(keyframes, table).to_numpy() for table in (self.truth.boxes, self.people))
        counts = np.bincount(true, minlength=len(keyframes))
        return self._slices(CROWDS, counts[true], np.where(counts[found] > 0, counts[found], np.nan))

    def _slices(self, tops: dict[str, float], true: np.ndarray, found: np.ndarray) -> Slices:
        true, found = (np.searchsorted(list(tops.values()), values) for values in (true, found))
        parts = {name: self.part(true == band, found == band) for band, name in enumerate(tops)}
        return {
            name: {"people": len(part.truth.boxes), "map": part.scores.map}
            for name, part in parts.items()
            if part.truth.action_matrix().any()
        }

    @cached_property
    def _judged(self) -> tuple[Judgement, np.ndarray, np.ndarray]:
        """With each detection's person and score."""
        judgement, scored = judge_people(self.truth, self.people, self.actions, self.protocol)
        return judgement, np.nonzero(scored)[0], self.actions[scored]
