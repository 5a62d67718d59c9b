"""A video that is gone through once from start to end, holding only the frames that are asked for."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Protocol

import av
import numpy as np
from numpy.typing import ArrayLike

from actorlab.models.detection.detector import PICTURES_PER_BATCH
from actorlab.video.frames import FrameNormalizer, YuvPlanes
from actorlab.video.media import Media
from actorlab.video.source import DisplayedFrame, Source, displayed_frames, open_source
from actorlab.video.store import SequentialVideo, VideoReader
from actorlab.video.timeline import TIME_TOLERANCE, Gap, gap_at, gaps_between


class FrameBuffer(VideoReader, Protocol):
    start: float
    duration: float  # infinite until the end has been reached
    gaps: Sequence[Gap]  # it grows, and always has those up to the times that were last made readable

    def advance(self, now: np.ndarray, later: np.ndarray) -> None:
        """Make the frames at `now` readable. `later` has the times that will yet be asked for, and may be passed."""

    def frame_numbers(self, seconds: ArrayLike) -> np.ndarray: ...


class StoredFrameBuffer(SequentialVideo):
    def __init__(self, entry: Path, start: float | None = None) -> None:
        super().__init__(entry)
        # A first frame may be a little late, behind its sound.
        self.start, self.duration = self.timeline.starts[0] // 1 if start is None else start, self.timeline.duration
        self.gaps: Sequence[Gap] = self.timeline.gaps

    def advance(self, now: np.ndarray, later: np.ndarray) -> None:
        """The store can be read anywhere."""

    def frame_numbers(self, seconds: ArrayLike) -> np.ndarray:
        return self.timeline.nearest_frame(seconds)


class SourceFrameBuffer:
    """Decodes each frame once, and converts and keeps only those that are wanted."""

    def __init__(self, media: Media, source: Source, frames: Iterator[av.VideoFrame], upright: FrameNormalizer) -> None:
        self.width, self.height, self.start, self.duration = upright.width, upright.height, media.start or 0, math.inf
        self._source, self._frames, self._upright = source, displayed_frames(media, source, frames), upright
        self.gaps: Sequence[Gap] = source.gaps
        self._held: list[DisplayedFrame] = []
        self._reached = -math.inf

    def advance(self, now: np.ndarray, later: np.ndarray) -> None:
        wanted = np.sort(np.append(now, later)) + TIME_TOLERANCE

        def is_wanted(shown: DisplayedFrame) -> bool:
            return bool(np.diff(np.searchsorted(wanted, [shown.since, shown.until]))[0])

        self._held = list(filter(is_wanted, self._held))
        while self._reached <= now.max() + TIME_TOLERANCE:
            shown = next(self._frames)
            self._reached = shown.until
            if is_wanted(shown):
                self._held.append(shown._replace(frame=self._upright(shown.frame)))
            if shown.until == math.inf:
                self.duration = self._source.timeline().of_frames([shown.number]).duration

    def frame_numbers(self, seconds: ArrayLike) -> np.ndarray:
        return np.array([held.number for held in self._at(seconds)])

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, YuvPlanes]]:
        return enumerate(YuvPlanes.of(held.frame) for held in self._at(seconds))

    def rgb_frames(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        for held in self._at(seconds):
            yield np.ascontiguousarray(held.frame.to_ndarray(format="rgb24")[: self.height, : self.width])

    def _at(self, seconds: ArrayLike) -> list[DisplayedFrame]:
        times = np.asarray(seconds) + TIME_TOLERANCE
        found = [self._held[n] for n in np.searchsorted([held.until for held in self._held], times, "right")]
        assert all(held.since <= time for held, time in zip(found, times, strict=True)), "wind comes first"
        return found


@contextmanager
def open_frame_buffer(media: Media, max_short_side: int | None = None) -> Iterator[SourceFrameBuffer]:
    with open_source(media) as (source, first, rest):
        yield SourceFrameBuffer(
            media, source, chain([first], rest), FrameNormalizer(first, source.pixel_aspect, max_short_side)
        )


# JOINED: When a video is looked at.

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
            number = max(number + 1, math.ceil((gap.end - TIME_TOLERANCE) / interval))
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
    reel: FrameBuffer, keyframes: Iterator[Keyframe], offsets: np.ndarray, slack: float = 0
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
        reel.advance(times(now), times(coming))
        inside = [one for one in now if one.seconds < reel.duration + slack]
        if shown := [_trimmed(one, reel) for one in inside if not gap_at(reel.gaps, one.seconds, reel.duration)]:
            yield shown
        if len(inside) < len(now):
            return


def _trimmed(keyframe: Keyframe, reel: FrameBuffer) -> Keyframe:
    start, seconds, end = keyframe
    return Keyframe(
        min(seconds, max([start, *(gap.end for gap in gaps_between(reel.gaps, start, seconds))])),
        seconds,
        min([end, reel.duration, *(gap.start for gap in gaps_between(reel.gaps, seconds, end))]),
    )
