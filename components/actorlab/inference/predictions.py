"""What a model says of one keyframe."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from actorlab.data.tables import BOX
from actorlab.video.timeline import Gap, gaps_between

PREDICTION_COLUMNS = ["video", "seconds", *BOX, "action", "score", "track"]


@dataclass(frozen=True)
class KeyframePrediction:
    seconds: float
    start: float  # it speaks for the time from `start` to `end`
    end: float
    frames: tuple[int, int]  # the numbers of those shown at `seconds` and at `end`
    boxes: np.ndarray  # (people, 4), as fractions of the picture
    tracks: np.ndarray
    scores: np.ndarray  # (people, classes): an action's chance times its box's score
    doing: np.ndarray  # which of those are above their thresholds


def predictions_table(video: str, moments: Iterable[KeyframePrediction], classes: Sequence[str]) -> pd.DataFrame:
    """A row for each person and action."""
    people, scores = [np.empty((0, 6))], [np.empty(0)]
    for moment in moments:
        people.append(np.column_stack([np.full(len(moment.boxes), moment.seconds), moment.boxes, moment.tracks]))
        scores.append(moment.scores.ravel())
    table = pd.DataFrame(np.concatenate(people).repeat(len(classes), axis=0), columns=["seconds", *BOX, "track"])
    actions = pd.array(list(classes) * (len(table) // len(classes)), "str")
    return table.assign(video=video, action=actions, score=np.concatenate(scores), track=table.track.astype(int))[
        PREDICTION_COLUMNS
    ]


# JOINED: Following people from one keyframe to the next.

# In body sizes. Between keyframes a second apart, a walker's boxes no longer overlap, so overlap cannot be the test.
JITTER, PACE = 0.5, 1.0  # how far someone may be from where they were heading: at once, and more for each second
PATIENCE = 2.0  # seconds for which someone may go unseen, if keyframes are closer than that
TRACK = np.dtype([("number", int), ("seen", float), ("centre", float, 2), ("velocity", float, 2), ("size", float)])


class Tracker:
    """It goes by place, pace and size, and not by looks, so people who cross may swap tracks."""

    def __init__(self, aspect: float, gaps: Sequence[Gap] = ()) -> None:
        """`aspect` is the picture's width over its height. No track goes on across a long one of the video's `gaps`."""
        self._gaps = gaps
        self._scale, self._tracks, self._count = np.array([aspect, 1]), np.empty(0, TRACK), 0

    def link(self, seconds: float, boxes: np.ndarray) -> np.ndarray:
        """A track number for each box of the next keyframe."""
        passed = gaps_between(self._gaps, self._tracks["seen"].max(), seconds) if len(self._tracks) else ()
        if any(gap.end - gap.start > PATIENCE for gap in passed):
            self._tracks = self._tracks[:0]
        now, before = np.zeros(len(boxes), TRACK), self._tracks
        now["seen"], now["centre"] = seconds, (boxes[:, :2] + boxes[:, 2:]) / 2 * self._scale
        now["size"] = ((boxes[:, 2:] - boxes[:, :2]) * self._scale).max(axis=1).clip(1e-6)
        elapsed = (seconds - before["seen"])[:, None]
        expected = before["centre"] + before["velocity"] * elapsed
        distances = np.linalg.norm(expected[:, None] - now["centre"], axis=2) / before["size"][:, None]
        costs = distances + 2 * np.abs(np.log(now["size"] / before["size"][:, None]))
        # Whoever was seen most lately has the stronger claim.
        fits = (costs < JITTER + PACE * np.minimum(elapsed, PATIENCE)) / (1 + elapsed) / (1 + costs)
        old, new = linear_sum_assignment(fits, maximize=True)
        old, new = old[fits[old, new] > 0], new[fits[old, new] > 0]

        now["number"][new] = before["number"][old]
        step = (now["centre"][new] - expected[old]) / np.maximum(elapsed[old], 0.5)  # close keyframes are noisy
        now["velocity"][new] = before["velocity"][old] + step
        newcomers = np.setdiff1d(np.arange(len(now)), new)
        now["number"][newcomers] = self._count + np.arange(len(newcomers))
        self._count += len(newcomers)
        unseen = np.delete(before, old)
        self._tracks = np.append(now, unseen[seconds - unseen["seen"] < PATIENCE])
        return now["number"]


# JOINED: Who did what, from when to when.

SEGMENT_COLUMNS = ["video", "track", "action", "start", "end", "score"]

Segment = tuple[int, str, float, float, float]  # those columns, without the video


@dataclass
class _Run:
    start: float
    end: float
    total: float = 0
    keyframes: int = 0


class Segmenter:
    """A segment is an unbroken run of keyframes on which one track does one action. Its score is their mean."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self._runs: dict[tuple[int, int], _Run] = {}

    def add(self, moment: KeyframePrediction) -> list[Segment]:
        """Those that this keyframe ends."""
        going_on = {}
        for person, action in zip(*np.nonzero(moment.doing), strict=True):
            key = int(moment.tracks[person]), int(action)
            joins = key in self._runs and self._runs[key].end == moment.start
            going_on[key] = run = self._runs.pop(key) if joins else _Run(moment.start, moment.end)
            run.end, run.total, run.keyframes = moment.end, run.total + moment.scores[person, action], run.keyframes + 1
        ended, self._runs = self.finish(), going_on
        return ended

    def finish(self) -> list[Segment]:
        return [
            (track, self._classes[action], run.start, run.end, float(run.total / run.keyframes))
            for (track, action), run in self._runs.items()
        ]


def segments_of(moments: Iterable[KeyframePrediction], classes: Sequence[str]) -> Iterator[Segment]:
    """In the order in which they end."""
    segmenter = Segmenter(classes)
    for moment in moments:
        yield from segmenter.add(moment)
    yield from segmenter.finish()
