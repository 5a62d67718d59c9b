"""When a video is looked at."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from actorlab.models.detection.finder import PICTURES_PER_BATCH
from actorlab.video.reels import Reel
from actorlab.video.timeline import TOLERANCE, Gap, gap_at, gaps_between

HELD_PIXELS = 150_000_000  # of the frames that one stretch reads: 225 MB
MOST_KEYFRAMES = 32


class Keyframe(NamedTuple):
    """It speaks for the time from `start` to `end`."""

    start: float
    seconds: float
    end: float


def every(interval: float, start: float, gaps: Sequence[Gap] = ()) -> Iterator[Keyframe]:
    """It steps over `gaps`, which may grow meanwhile: a clock can jump by years."""
    number = math.ceil(round(start / interval, 6))
    while True:
        keyframe = Keyframe(*(round(max(start, (number + shift) * interval), 6) for shift in (-0.5, 0, 0.5)))
        if gap := gap_at(gaps, keyframe.seconds, math.inf):
            number = max(number + 1, math.ceil((gap.end - TOLERANCE) / interval))
        else:
            yield keyframe
            number += 1


def at(seconds: np.ndarray, interval: float, start: float) -> Iterator[Keyframe]:
    """Neighbours share the time between them. Beside a longer gap, a keyframe reaches half an interval."""
    between = np.where(np.diff(seconds) <= 1.5 * interval, (seconds[1:] + seconds[:-1]) / 2, np.nan)
    starts, ends = np.append(np.nan, between), np.append(between, np.nan)
    starts = np.where(np.isnan(starts), seconds - interval / 2, starts).clip(start)
    ends = np.where(np.isnan(ends), seconds + interval / 2, ends)
    spans = zip(starts.round(6).tolist(), seconds.tolist(), ends.round(6).tolist(), strict=True)
    return (Keyframe(*span) for span in spans)


def wound_to(
    reel: Reel, keyframes: Iterator[Keyframe], offsets: np.ndarray, slack: float = 0
) -> Iterator[list[Keyframe]]:
    """A few keyframes at a time, until `slack` after the video's end. A lot's frames at `offsets` are then readable.

    A keyframe in one of the video's gaps is left out, and the others' spans stop at a gap.
    """
    fitting = HELD_PIXELS // (reel.width * reel.height * len(offsets))
    size = min(MOST_KEYFRAMES, fitting // PICTURES_PER_BATCH * PICTURES_PER_BATCH or fitting or 1)

    def times(some: list[Keyframe] | deque[Keyframe]) -> np.ndarray:
        return np.ravel([[*(one.seconds + offsets), one.seconds, one.end] for one in some])

    coming = deque(islice(keyframes, size))
    while now := [coming.popleft() for _ in range(min(size, len(coming)))]:
        passed = times(now).max() - min(0, offsets.min())  # the clip of a keyframe until then overlaps these
        while (len(coming) < size or coming[-1].seconds <= passed) and (following := next(keyframes, None)):
            coming.append(following)
        reel.wind(times(now), times(coming))
        inside = [one for one in now if one.seconds < reel.duration + slack]
        if shown := [_trimmed(one, reel) for one in inside if not gap_at(reel.gaps, one.seconds, reel.duration)]:
            yield shown
        if len(inside) < len(now):
            return


def _trimmed(keyframe: Keyframe, reel: Reel) -> Keyframe:
    start, seconds, end = keyframe
    return Keyframe(
        min(seconds, max([start, *(gap.end for gap in gaps_between(reel.gaps, start, seconds))])),
        seconds,
        min([end, reel.duration, *(gap.start for gap in gaps_between(reel.gaps, seconds, end))]),
    )
