"""Who did what, from when to when."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from actorlab.inference.moments import Moment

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

    def add(self, moment: Moment) -> list[Segment]:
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


def segments_of(moments: Iterable[Moment], classes: Sequence[str]) -> Iterator[Segment]:
    """In the order in which they end."""
    segmenter = Segmenter(classes)
    for moment in moments:
        yield from segmenter.add(moment)
    yield from segmenter.finish()
