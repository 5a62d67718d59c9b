"""Detectors that run together on new video, as a registered model carries them."""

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
    weight: float = 1
    short_side: int | None = None


class EnsembleCard(Section):
    format_version: int = 1
    members: dict[MemberName, MemberConfig]
    threshold: float
    fusion_iou: float = 0.55
    max_people: int = 500
    store: StoreSettings = StoreSettings()


@dataclass(frozen=True)
class Ensemble:
    card: EnsembleCard
    detectors: Mapping[str, PersonDetector]

    @classmethod
    def load(cls, folder: Path) -> Ensemble:
        card = read_card(EnsembleCard, folder / ENSEMBLE_CARD)
        return cls(card, {name: load_detector(folder / name, seat.short_side) for name, seat in card.members.items()})

    @classmethod
    def from_member(cls, folder: Path) -> Ensemble:
        """A trained member alone, at the threshold that its training chose."""
        member = CrowdDetector.load(folder)
        card = EnsembleCard(
            members={"member": MemberConfig()}, threshold=member.card.threshold, store=member.card.store
        )
        return cls(card, {"member": member})

    def save(self, folder: Path) -> None:
        folder.mkdir()
        for name in self.card.members:
            self.detectors[name].save(folder / name)
        (folder / ENSEMBLE_CARD).write_text(self.card.model_dump_json(indent=2), encoding="utf-8")

    def detect(self, video: VideoReader, seconds: np.ndarray) -> pd.DataFrame:
        card = self.card
        tables = [
            detections_table(seconds, self.detectors[name].detect(video, seconds)).assign(video="")
            for name in card.members
        ]
        fused = fuse_tables(tables, [seat.weight for seat in card.members.values()], card.fusion_iou)
        return confident(fused, card.threshold, card.max_people)[DETECTION_COLUMNS]


# JOINED: Weighted box fusion that leaves crowds intact: a fused box takes at most one box from each member.


def fuse(found: Sequence[np.ndarray], weights: Sequence[float], threshold: float) -> np.ndarray:
    """One picture's rows of x1, y1, x2, y2 and a positive score, from each member in turn. Best first.

    A fused box is the mean of its parts by score times weight. Its score is the weighted mean of the
    members' scores, in which a member that did not see it counts as 0.
    """
    boxes, votes = np.empty((0, 4)), np.empty(0)
    for rows, weight in zip(found, weights, strict=True):
        theirs, their_votes = rows[:, :4], rows[:, 4] * weight / sum(weights)
        overlaps = iou(boxes[:, None], theirs[None])
        # By overlap alone, a faint sibling could take the place of the confident box beside it.
        gains = np.where(overlaps > threshold, overlaps * (votes[:, None] + their_votes), 0)
        i, j = linear_sum_assignment(gains, maximize=True)
        i, j = i[gains[i, j] > 0], j[gains[i, j] > 0]
        votes[i] += their_votes[j]
        boxes[i] += (theirs[j] - boxes[i]) * (their_votes[j] / votes[i])[:, None]
        boxes, votes = np.vstack([boxes, np.delete(theirs, j, axis=0)]), np.append(votes, np.delete(their_votes, j))
    return np.column_stack([boxes, votes])[np.argsort(-votes, kind="stable")]


def fuse_tables(tables: Sequence[pd.DataFrame], weights: Sequence[float], threshold: float) -> pd.DataFrame:
    """The same, on every keyframe of the members' tables."""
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
    fused = [fuse(found, weights, threshold) for found in zip(*by_member, strict=True)]
    people = keyframes.iloc[np.repeat(np.arange(len(keyframes)), [len(rows) for rows in fused])].reset_index(drop=True)
    return people.join(pd.DataFrame(np.concatenate(fused), columns=[*BOX, "score"]))


def confident(people: pd.DataFrame, threshold: float, max_people: int) -> pd.DataFrame:
    kept = people[people.score > threshold].sort_values("score", ascending=False, kind="stable")
    return kept.groupby(KEYFRAME).head(max_people).sort_index(ignore_index=True)
