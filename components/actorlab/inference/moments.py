"""What a model says of one keyframe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from actorlab.data.tables import BOX

COLUMNS = ["video", "seconds", *BOX, "action", "score", "track"]


@dataclass(frozen=True)
class Moment:
    seconds: float
    start: float  # it speaks for the time from `start` to `end`
    end: float
    frames: tuple[int, int]  # the numbers of those shown at `seconds` and at `end`
    boxes: np.ndarray  # (people, 4), as fractions of the picture
    tracks: np.ndarray
    scores: np.ndarray  # (people, classes): an action's chance times its box's score
    doing: np.ndarray  # which of those are above their thresholds


def as_table(video: str, moments: Iterable[Moment], classes: Sequence[str]) -> pd.DataFrame:
    """A row for each person and action."""
    people, scores = [np.empty((0, 6))], [np.empty(0)]
    for moment in moments:
        people.append(np.column_stack([np.full(len(moment.boxes), moment.seconds), moment.boxes, moment.tracks]))
        scores.append(moment.scores.ravel())
    table = pd.DataFrame(np.concatenate(people).repeat(len(classes), axis=0), columns=["seconds", *BOX, "track"])
    actions = pd.array(list(classes) * (len(table) // len(classes)), "str")
    return table.assign(video=video, action=actions, score=np.concatenate(scores), track=table.track.astype(int))[
        COLUMNS
    ]
