"""Weighted box fusion that leaves crowds intact: a fused box takes at most one box from each member."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from actorlab.data.geometry import iou
from actorlab.data.tables import BOX, KEYFRAME, keyframe_numbers
from actorlab.evaluation.ordering import rows_by_group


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
        [values[rows] for rows in rows_by_group(keyframe_numbers(keyframes, table).to_numpy(), len(keyframes))]
        for table in tables
        for values in [table[[*BOX, "score"]].to_numpy(float)]
    ]
    fused = [fuse(found, weights, threshold) for found in zip(*by_member, strict=True)]
    people = keyframes.iloc[np.repeat(np.arange(len(keyframes)), [len(rows) for rows in fused])].reset_index(drop=True)
    return people.join(pd.DataFrame(np.concatenate(fused), columns=[*BOX, "score"]))


def confident(people: pd.DataFrame, threshold: float, max_people: int) -> pd.DataFrame:
    kept = people[people.score > threshold].sort_values("score", ascending=False, kind="stable")
    return kept.groupby(KEYFRAME).head(max_people).sort_index(ignore_index=True)
