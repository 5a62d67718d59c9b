"""Frame-mAP of a model's scores on a dataset."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import Field

from actorlab.core.errors import UserError
from actorlab.core.section import Section
from actorlab.data.dataset import Dataset
from actorlab.data.geometry import inside, iou
from actorlab.data.importers.label_maps import read_label_map
from actorlab.evaluation.matching import Boxes, best_overlap
from actorlab.evaluation.protocols import PROTOCOLS, FrameProtocol, Judgement, Scores, judge_frames


class EvaluateSettings(Section):
    protocol: FrameProtocol = Field("ava-uncapped", description="`ava`, `ava-uncapped`, `hie` or `jhmdb`")
    classes: tuple[str, ...] | str | None = Field(None, description="Those to score: a list, or a label map's file")

    def scored_classes(self, known: list[str], root: Path) -> list[str]:
        wanted = self.classes or known
        if isinstance(wanted, str):
            if not (root / wanted).is_file():
                raise UserError(f"evaluate.classes is a list or a label map, but there is no file {root / wanted}.")
            wanted = list(read_label_map(root / wanted).names.values())
        if unknown := [name for name in wanted if name not in known]:
            raise UserError(f"evaluate.classes names {unknown}, but the dataset's classes are {known}.")
        return [name for name in known if name in wanted]


def frame_map(truth: Dataset, people: pd.DataFrame, scores: np.ndarray, protocol: FrameProtocol) -> Scores:
    """Score `people`, boxes on `truth`'s keyframes, whose actions have `scores` of (people, classes)."""
    return judge_people(truth, people, scores, protocol)[0].scores()


def judge_people(
    truth: Dataset, people: pd.DataFrame, scores: np.ndarray, protocol: FrameProtocol
) -> tuple[Judgement, np.ndarray]:
    """The detections are the cells of `scores` whose class is labelled on their keyframe. That mask comes second.

    A box in an ignore region, or on someone whose actions were not labelled, is never counted as wrong.
    """
    rules = PROTOCOLS[protocol]

    def located(table: pd.DataFrame) -> Boxes:
        boxes = Boxes.on(truth.keyframes, table)
        if not rules.inclusive_pixels:
            return boxes
        sizes = truth.videos.set_index("video").loc[table.video, ["width", "height"]]
        return replace(boxes, corners=boxes.corners * np.tile(sizes, 2))

    def instances(boxes: Boxes, chosen: np.ndarray) -> Boxes:
        rows, classes = np.nonzero(chosen)
        return Boxes(boxes.frames[rows], classes, boxes.corners[rows])

    found, scored = located(people), truth.labelled_matrix(people)
    excused = best_overlap(found, located(truth.ignored), inside) > 0.5
    excused |= best_overlap(found, located(truth.boxes[truth.boxes.actions.isna()]), iou) >= 0.5
    true_boxes = instances(located(truth.boxes), truth.action_matrix())
    excused = np.repeat(excused, scored.sum(axis=1))
    return judge_frames(true_boxes, instances(found, scored), scores[scored], truth.classes, rules, excused), scored
