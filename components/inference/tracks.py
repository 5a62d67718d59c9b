"""Following people from one keyframe to the next."""

from itertools import count

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from actorlab.components.data.tables import BOX
from actorlab.components.metrics.matching import iou

MIN_OVERLAP = 0.1


def link_tracks(people: pd.DataFrame, keyframes: np.ndarray) -> np.ndarray:
    """A track number for each row. A track goes on while its box overlaps one on the next keyframe."""
    boxes, rows_at = people[BOX].to_numpy(float), people.groupby("seconds").indices
    tracks, numbers = np.full(len(people), -1), count()
    before = nobody = np.empty(0, int)
    for seconds in keyframes:
        now = rows_at.get(seconds, nobody)
        overlaps = iou(boxes[before, None], boxes[None, now])
        old, new = linear_sum_assignment(overlaps * (overlaps >= MIN_OVERLAP), maximize=True)
        linked = overlaps[old, new] >= MIN_OVERLAP
        tracks[now[new[linked]]] = tracks[before[old[linked]]]
        newcomers = now[tracks[now] < 0]
        tracks[newcomers] = [next(numbers) for _ in newcomers]
        before = now
    return tracks
