"""The keyframes at which a video is predicted, and the frame buffers that read its clips in one pass."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol

import av
import numpy as np
from numpy.typing import ArrayLike

from actorlab.models.detection.detector import PICTURES_PER_BATCH
from actorlab.video.frames import FrameNormalizer, YuvPlanes
from actorlab.video.media import Media
from actorlab.video.source import DisplayedFrame, Source, displayed_frames, open_source
from actorlab.video.store import SequentialVideo, VideoReader, is_stored
from actorlab.video.timeline import TIME_TOLERANCE, Gap, gap_at, gaps_between

MAX_BUFFERED_PIXELS = 150_000_000  # in the frames that one chunk reads: 225 MB
MAX_CHUNK_KEYFRAMES = 32


class KeyframeSpan(NamedTuple):
    """A keyframe's time in `seconds`, and the span of video from `start` to `end` that it stands for."""

    start: float
    seconds: float
    end: float


def regular_keyframes(interval: float, start: float, gaps: Sequence[Gap] = ()) -> Iterator[KeyframeSpan]:
    """Yield a keyframe at every multiple of `interval` from `start` on, without end.

    It steps over `gaps`, which may grow meanwhile, because a recorder's clock can jump by years.
    """
    number = math.ceil(round(start / interval, 6))
    while True:
        keyframe = KeyframeSpan(*(round(max(start, (number + shift) * interval), 6) for shift in (-0.5, 0, 0.5)))
        if gap := gap_at(gaps, keyframe.seconds, math.inf):
            number = max(number + 1, math.ceil((gap.end - TIME_TOLERANCE) / interval))
        else:
            yield keyframe
            number += 1


def given_keyframes(seconds: np.ndarray, interval: float, start: float) -> Iterator[KeyframeSpan]:
    """Yield a keyframe at each of these sorted times.

    Neighbours split the time between them. Where they are over 1.5 intervals apart, each covers half an interval.
    """
    between = np.where(np.diff(seconds) <= 1.5 * interval, (seconds[1:] + seconds[:-1]) / 2, np.nan)
    starts, ends = np.append(np.nan, between), np.append(between, np.nan)
    starts = np.where(np.isnan(starts), seconds - interval / 2, starts).clip(start)
    ends = np.where(np.isnan(ends), seconds + interval / 2, ends)
    spans = zip(starts.round(6).tolist(), seconds.tolist(), ends.round(6).tolist(), strict=True)
    return (KeyframeSpan(*span) for span in spans)


def buffered_chunks(
    buffer: FrameBuffer, keyframes: Iterator[KeyframeSpan], offsets: np.ndarray, slack: float = 0
) -> Iterator[list[KeyframeSpan]]:
    """Yield the keyframes in chunks, advancing the buffer so that each chunk's frames at `offsets` can be read.

    It stops `slack` seconds after the video's end. A keyframe in one of the video's gaps is left out, and the spans of
    the others stop at a gap.
    """
    fitting = MAX_BUFFERED_PIXELS // (buffer.width * buffer.height * len(offsets))
    size = min(MAX_CHUNK_KEYFRAMES, fitting // PICTURES_PER_BATCH * PICTURES_PER_BATCH or fitting or 1)

    def times(some: list[KeyframeSpan] | deque[KeyframeSpan]) -> np.ndarray:
        return np.ravel([[*(one.seconds + offsets), one.seconds, one.end] for one in some])

    upcoming = deque(islice(keyframes, size))
    while now := [upcoming.popleft() for _ in range(min(size, len(upcoming)))]:
        horizon = times(now).max() - min(0, offsets.min())  # keyframes up to here have clips that overlap this chunk's
        while (len(upcoming) < size or upcoming[-1].seconds <= horizon) and (following := next(keyframes, None)):
            upcoming.append(following)
        buffer.advance(times(now), times(upcoming))
        inside = [one for one in now if one.seconds < buffer.duration + slack]
        if kept := [one for one in inside if not gap_at(buffer.gaps, one.seconds, buffer.duration)]:
            yield [_trim_to_gaps(one, buffer) for one in kept]
        if len(inside) < len(now):
            return


def _trim_to_gaps(keyframe: KeyframeSpan, buffer: FrameBuffer) -> KeyframeSpan:
    start, seconds, end = keyframe
    return KeyframeSpan(
        min(seconds, max([start, *(gap.end for gap in gaps_between(buffer.gaps, start, seconds))])),
        seconds,
        min([end, buffer.duration, *(gap.start for gap in gaps_between(buffer.gaps, seconds, end))]),
    )


@contextmanager
def open_frame_buffer(media: Media, max_short_side: int | None = None) -> Iterator[FrameBuffer]:
    """Open a source video, or a clip store entry if `media.path` names one. `max_short_side` shrinks only a source."""
    if media.path.suffix in ("", ".mp4") and is_stored(entry := media.path.with_suffix("")):
        yield StoredFrameBuffer(entry, media.start)
        return
    with open_source(media) as (source, first, frames):
        yield SourceFrameBuffer(media, source, frames, FrameNormalizer(first, source.pixel_aspect, max_short_side))


class FrameBuffer(VideoReader, Protocol):
    """A `VideoReader` that goes through a video once, and can read only the times that it was advanced to."""

    start: float
    duration: float  # infinite until the end has been reached
    gaps: Sequence[Gap]  # grows while reading, and is complete up to the times last passed to `advance`

    def advance(self, now: np.ndarray, later: np.ndarray) -> None:
        """Make the frames at the times `now` readable, and keep any that it passes for the times `later`."""

    def frame_numbers(self, seconds: ArrayLike) -> np.ndarray:
        """Return the numbers of the frames that are displayed at these times."""


class StoredFrameBuffer(SequentialVideo):
    """The `FrameBuffer` of a clip store entry."""

    def __init__(self, entry: Path, start: float | None = None) -> None:
        super().__init__(entry)
        # A first frame may be a little late, if the audio starts first.
        self.start, self.duration = self.timeline.starts[0] // 1 if start is None else start, self.timeline.duration
        self.gaps: Sequence[Gap] = self.timeline.gaps

    def advance(self, now: np.ndarray, later: np.ndarray) -> None:
        """Do nothing, since the store can be read at any time."""

    def frame_numbers(self, seconds: ArrayLike) -> np.ndarray:
        """Return the numbers of the stored frames that are displayed at these times."""
        return self.timeline.nearest_frame(seconds)


class SourceFrameBuffer:
    """The `FrameBuffer` of a source video. It decodes each frame once, and keeps only those that are wanted."""

    def __init__(
        self, media: Media, source: Source, frames: Iterator[av.VideoFrame], normalizer: FrameNormalizer
    ) -> None:
        self.width, self.height = normalizer.width, normalizer.height
        self.start, self.duration = media.start or 0, math.inf
        self._source, self._frames, self._normalizer = source, displayed_frames(media, source, frames), normalizer
        self.gaps: Sequence[Gap] = source.gaps
        self._held: list[DisplayedFrame] = []
        self._reached = -math.inf

    def advance(self, now: np.ndarray, later: np.ndarray) -> None:
        """Drop the frames that are no longer wanted, and decode up to the last time in `now`."""
        wanted = np.sort(np.append(now, later)) + TIME_TOLERANCE

        def is_wanted(displayed: DisplayedFrame) -> bool:
            return bool(np.diff(np.searchsorted(wanted, [displayed.since, displayed.until]))[0])

        self._held = list(filter(is_wanted, self._held))
        while self._reached <= now.max() + TIME_TOLERANCE:
            displayed = next(self._frames)
            self._reached = displayed.until
            if is_wanted(displayed):
                self._held.append(displayed._replace(frame=self._normalizer(displayed.frame)))
            if displayed.until == math.inf:
                self.duration = self._source.timeline().of_frames([displayed.number]).duration

    def frame_numbers(self, seconds: ArrayLike) -> np.ndarray:
        """Return the source's numbers for the frames that are displayed at these times."""
        return np.array([held.number for held in self._at(seconds)])

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, YuvPlanes]]:
        """Yield `(i, the frame at seconds[i])` in order."""
        return enumerate(YuvPlanes.of(held.frame) for held in self._at(seconds))

    def rgb_frames(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        """Yield the frames at these times, as uint8 RGB of shape (height, width, 3)."""
        for held in self._at(seconds):
            yield np.ascontiguousarray(held.frame.to_ndarray(format="rgb24")[: self.height, : self.width])

    def _at(self, seconds: ArrayLike) -> list[DisplayedFrame]:
        times = np.asarray(seconds) + TIME_TOLERANCE
        found = [self._held[n] for n in np.searchsorted([held.until for held in self._held], times, "right")]
        assert all(held.since <= time for held, time in zip(found, times, strict=True)), "advance() must come first"
        return found
