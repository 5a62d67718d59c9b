"""An ensemble of person detectors, and the weighted box fusion that combines their detections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from actorlab.core.artifacts import read_card
from actorlab.core.section import Section
from actorlab.data.geometry import iou
from actorlab.data.tables import BOX, KEYFRAME, keyframe_indices
from actorlab.evaluation.matching import rows_by_group
from actorlab.models.detection.detector import (
    DETECTION_COLUMNS,
    CrowdDetector,
    PersonDetector,
    detections_table,
    load_detector,
)
from actorlab.models.detection.settings import MemberName
from actorlab.video.store import StoreSettings, VideoReader

ENSEMBLE_CARD = "ensemble.json"


class MemberConfig(Section):
    """One member's weight in box fusion, and the short side of its input if that differs from the model's own."""

    weight: float = 1
    short_side: int | None = None


class EnsembleCard(Section):
    """The file that lists an ensemble's members, and says how their boxes are fused and filtered."""

    format_version: int = 1
    members: dict[MemberName, MemberConfig]
    threshold: float
    fusion_iou: float = 0.55
    max_people: int = 500
    store: StoreSettings = StoreSettings()


@dataclass(frozen=True)
class Ensemble:
    """Detectors that run together on new video. A registered model carries one ensemble."""

    card: EnsembleCard
    detectors: Mapping[str, PersonDetector]

    @classmethod
    def load(cls, folder: Path) -> Ensemble:
        """Load the card and every member from a folder that `save` wrote."""
        card = read_card(EnsembleCard, folder / ENSEMBLE_CARD)
        return cls(
            card, {name: load_detector(folder / name, member.short_side) for name, member in card.members.items()}
        )

    @classmethod
    def from_member(cls, folder: Path) -> Ensemble:
        """Make an ensemble of one trained detector, with the threshold that its training chose."""
        member = CrowdDetector.load(folder)
        card = EnsembleCard(
            members={"member": MemberConfig()}, threshold=member.card.threshold, store=member.card.store
        )
        return cls(card, {"member": member})

    def save(self, folder: Path) -> None:
        """Write the card to a new folder, with a subfolder for each member."""
        folder.mkdir()
        for name in self.card.members:
            self.detectors[name].save(folder / name)
        (folder / ENSEMBLE_CARD).write_text(self.card.model_dump_json(indent=2), encoding="utf-8")

    def detect(self, video: VideoReader, seconds: np.ndarray) -> pd.DataFrame:
        """Return the fused and filtered detections at these times, as a table with `DETECTION_COLUMNS`."""
        card = self.card
        tables = [
            detections_table(seconds, self.detectors[name].detect(video, seconds)).assign(video="")
            for name in card.members
        ]
        fused = fuse_tables(tables, [member.weight for member in card.members.values()], card.fusion_iou)
        return filter_detections(fused, card.threshold, card.max_people)[DETECTION_COLUMNS]


def fuse_boxes(detections: Sequence[np.ndarray], weights: Sequence[float], threshold: float) -> np.ndarray:
    """Fuse one picture's detections. Each member gives, and the result is, (boxes, 5) rows of a box and a score.

    A fused box takes at most one box from each member, so that people who overlap in a crowd stay apart. Its corners
    are the mean of its parts, weighted by score times member weight. Its score is the weighted mean of the members'
    scores, in which a member that missed it counts as 0. Scores must be positive. The result is sorted by descending
    score.
    """
    boxes, scores = np.empty((0, 4)), np.empty(0)
    for rows, weight in zip(detections, weights, strict=True):
        new_boxes, new_scores = rows[:, :4], rows[:, 4] * weight / sum(weights)
        overlaps = iou(boxes[:, None], new_boxes[None])
        # Matching by IoU alone would let a low-scoring box take the place of the confident one beside it.
        gains = np.where(overlaps > threshold, overlaps * (scores[:, None] + new_scores), 0)
        i, j = linear_sum_assignment(gains, maximize=True)
        i, j = i[gains[i, j] > 0], j[gains[i, j] > 0]
        scores[i] += new_scores[j]
        boxes[i] += (new_boxes[j] - boxes[i]) * (new_scores[j] / scores[i])[:, None]
        boxes, scores = np.vstack([boxes, np.delete(new_boxes, j, axis=0)]), np.append(scores, np.delete(new_scores, j))
    return np.column_stack([boxes, scores])[np.argsort(-scores, kind="stable")]


def fuse_tables(tables: Sequence[pd.DataFrame], weights: Sequence[float], threshold: float) -> pd.DataFrame:
    """Apply `fuse_boxes` to every keyframe, given one table of detections for each member."""
    if len(tables) == 1:
        return tables[0]
    keyframes = pd.concat([table[KEYFRAME] for table in tables]).drop_duplicates().sort_values(KEYFRAME)
    if keyframes.empty:
        return tables[0]
    by_member = [
        [values[rows] for rows in rows_by_group(keyframe_indices(keyframes, table).to_numpy(), len(keyframes))]
        for table in tables
        for values in [table[[*BOX, "score"]].to_numpy(float)]
    ]
    fused = [fuse_boxes(detections, weights, threshold) for detections in zip(*by_member, strict=True)]
    people = keyframes.iloc[np.repeat(np.arange(len(keyframes)), [len(rows) for rows in fused])].reset_index(drop=True)
    return people.join(pd.DataFrame(np.concatenate(fused), columns=[*BOX, "score"]))


def filter_detections(people: pd.DataFrame, threshold: float, max_people: int) -> pd.DataFrame:
    """Keep the detections that score above the threshold, and at most the best `max_people` on each keyframe."""
    kept = people[people.score > threshold].sort_values("score", ascending=False, kind="stable")
    return kept.groupby(KEYFRAME).head(max_people).sort_index(ignore_index=True)
