"""Predictions at keyframes, and their linking over time into tracks and segments."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from actorlab.data.tables import BOX
from actorlab.video.timeline import Gap, gaps_between

PREDICTION_COLUMNS = ["video", "seconds", *BOX, "action", "score", "track"]

# How far someone may be from their predicted position, in body sizes: a fixed amount, plus more for each second.
# Overlap cannot be the test, because a walker's boxes a second apart do not overlap.
MAX_JITTER, MAX_SPEED = 0.5, 1.0
MAX_UNSEEN_SECONDS = 2.0  # how long a track survives without a box, if keyframes are closer together than that
TRACK = np.dtype([("number", int), ("seen", float), ("centre", float, 2), ("velocity", float, 2), ("size", float)])

SEGMENT_COLUMNS = ["video", "track", "action", "start", "end", "score"]

Segment = tuple[int, str, float, float, float]  # those columns, without the video


@dataclass(frozen=True)
class KeyframePrediction:
    """The people at one keyframe, and their action scores. `Predictor.stream` yields these.

    Attributes:
        seconds: The keyframe's time in the video.
        start: The start of the span of video that the keyframe stands for, usually half an interval earlier.
        end: The end of that span, usually half an interval later.
        frames: The numbers of the frames that are displayed at `seconds` and at `end`.
        boxes: Floats of shape (people, 4): x1, y1, x2 and y2 as fractions of the upright frame.
        tracks: Integers of shape (people,). A person keeps their number from one keyframe to the next.
        scores: Floats of shape (people, classes): the action's probability times the box's score. The columns
            are in the order of `Predictor.classes`.
        doing: Booleans of shape (people, classes), true where the score is above the class's threshold. Of
            mutually exclusive classes, only the best can be true.
    """

    seconds: float
    start: float
    end: float
    frames: tuple[int, int]
    boxes: np.ndarray
    tracks: np.ndarray
    scores: np.ndarray
    doing: np.ndarray


def predictions_table(video: str, predictions: Iterable[KeyframePrediction], classes: Sequence[str]) -> pd.DataFrame:
    """Return a table of `PREDICTION_COLUMNS`, with a row for each keyframe, person and class."""
    people, scores = [np.empty((0, 6))], [np.empty(0)]
    for prediction in predictions:
        people.append(
            np.column_stack([np.full(len(prediction.boxes), prediction.seconds), prediction.boxes, prediction.tracks])
        )
        scores.append(prediction.scores.ravel())
    table = pd.DataFrame(np.concatenate(people).repeat(len(classes), axis=0), columns=["seconds", *BOX, "track"])
    actions = pd.array(list(classes) * (len(table) // len(classes)), "str")
    return table.assign(video=video, action=actions, score=np.concatenate(scores), track=table.track.astype(int))[
        PREDICTION_COLUMNS
    ]


class Tracker:
    """Links people's boxes from one keyframe to the next by position, velocity and size.

    It ignores appearance, so people who cross may swap tracks. `aspect` is the frame's width over its height. No track
    continues across a long one of the video's `gaps`.
    """

    def __init__(self, aspect: float, gaps: Sequence[Gap] = ()) -> None:
        self._gaps = gaps
        self._scale, self._tracks, self._count = np.array([aspect, 1]), np.empty(0, TRACK), 0

    def link(self, seconds: float, boxes: np.ndarray) -> np.ndarray:
        """Return a track number for each of the next keyframe's (people, 4) boxes."""
        passed = gaps_between(self._gaps, self._tracks["seen"].max(), seconds) if len(self._tracks) else ()
        if any(gap.end - gap.start > MAX_UNSEEN_SECONDS for gap in passed):
            self._tracks = self._tracks[:0]
        now, before = np.zeros(len(boxes), TRACK), self._tracks
        now["seen"], now["centre"] = seconds, (boxes[:, :2] + boxes[:, 2:]) / 2 * self._scale
        now["size"] = ((boxes[:, 2:] - boxes[:, :2]) * self._scale).max(axis=1).clip(1e-6)
        elapsed = (seconds - before["seen"])[:, None]
        expected = before["centre"] + before["velocity"] * elapsed
        distances = np.linalg.norm(expected[:, None] - now["centre"], axis=2) / before["size"][:, None]
        costs = distances + 2 * np.abs(np.log(now["size"] / before["size"][:, None]))
        # A track that was seen more recently has the stronger claim to a box.
        affinity = (
            (costs < MAX_JITTER + MAX_SPEED * np.minimum(elapsed, MAX_UNSEEN_SECONDS)) / (1 + elapsed) / (1 + costs)
        )
        old, new = linear_sum_assignment(affinity, maximize=True)
        old, new = old[affinity[old, new] > 0], new[affinity[old, new] > 0]

        now["number"][new] = before["number"][old]
        step = (now["centre"][new] - expected[old]) / np.maximum(elapsed[old], 0.5)  # close keyframes are noisy
        now["velocity"][new] = before["velocity"][old] + step
        unmatched = np.setdiff1d(np.arange(len(now)), new)
        now["number"][unmatched] = self._count + np.arange(len(unmatched))
        self._count += len(unmatched)
        unseen = np.delete(before, old)
        self._tracks = np.append(now, unseen[seconds - unseen["seen"] < MAX_UNSEEN_SECONDS])
        return now["number"]


def find_segments(predictions: Iterable[KeyframePrediction], classes: Sequence[str]) -> Iterator[Segment]:
    """Yield the segments of a video's predictions, in the order in which they end."""
    segmenter = Segmenter(classes)
    for prediction in predictions:
        yield from segmenter.add(prediction)
    yield from segmenter.finish()


class Segmenter:
    """Joins keyframes into segments.

    A segment is an unbroken run of keyframes at which one track does one action. Its score is the mean of theirs.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self._runs: dict[tuple[int, int], _OpenSegment] = {}

    def add(self, prediction: KeyframePrediction) -> list[Segment]:
        """Add the next keyframe, and return the segments that do not continue into it."""
        continued = {}
        for person, action in zip(*np.nonzero(prediction.doing), strict=True):
            key = int(prediction.tracks[person]), int(action)
            joins = key in self._runs and self._runs[key].end == prediction.start
            continued[key] = run = self._runs.pop(key) if joins else _OpenSegment(prediction.start, prediction.end)
            run.end, run.total, run.keyframes = (
                prediction.end,
                run.total + prediction.scores[person, action],
                run.keyframes + 1,
            )
        ended, self._runs = self.finish(), continued
        return ended

    def finish(self) -> list[Segment]:
        """Return the segments that are still open."""
        return [
            (track, self._classes[action], run.start, run.end, float(run.total / run.keyframes))
            for (track, action), run in self._runs.items()
        ]


@dataclass
class _OpenSegment:
    start: float
    end: float
    total: float = 0
    keyframes: int = 0
