"""A video that is gone through once from start to end, holding only the frames that are asked for."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Protocol

import av
import numpy as np
from numpy.typing import ArrayLike

from actorlab.video.media import Media
from actorlab.video.pictures import Planes, Upright
from actorlab.video.reader import OrderedVideo, Video
from actorlab.video.source import Shown, Source, open_source, shown_frames
from actorlab.video.timeline import TOLERANCE, Gap


class Reel(Video, Protocol):
    start: float
    duration: float  # infinite until the end has been reached
    gaps: Sequence[Gap]  # it grows, and always has those up to the times that were last made readable

    def wind(self, now: np.ndarray, later: np.ndarray) -> None:
        """Make the frames at `now` readable. `later` has the times that will yet be asked for, and may be passed."""

    def frame_numbers(self, seconds: ArrayLike) -> np.ndarray: ...


class StoredReel(OrderedVideo):
    def __init__(self, entry: Path, start: float | None = None) -> None:
        super().__init__(entry)
        # A first frame may be a little late, behind its sound.
        self.start, self.duration = self.timeline.starts[0] // 1 if start is None else start, self.timeline.duration
        self.gaps: Sequence[Gap] = self.timeline.gaps

    def wind(self, now: np.ndarray, later: np.ndarray) -> None:
        """The store can be read anywhere."""

    def frame_numbers(self, seconds: ArrayLike) -> np.ndarray:
        return self.timeline.nearest_frame(seconds)


class SourceReel:
    """Decodes each frame once, and converts and keeps only those that are wanted."""

    def __init__(self, media: Media, source: Source, frames: Iterator[av.VideoFrame], upright: Upright) -> None:
        self.width, self.height, self.start, self.duration = upright.width, upright.height, media.start or 0, math.inf
        self._source, self._frames, self._upright = source, shown_frames(media, source, frames), upright
        self.gaps: Sequence[Gap] = source.gaps
        self._held: list[Shown] = []
        self._reached = -math.inf

    def wind(self, now: np.ndarray, later: np.ndarray) -> None:
        wanted = np.sort(np.append(now, later)) + TOLERANCE

        def is_wanted(shown: Shown) -> bool:
            return bool(np.diff(np.searchsorted(wanted, [shown.since, shown.until]))[0])

        self._held = list(filter(is_wanted, self._held))
        while self._reached <= now.max() + TOLERANCE:
            shown = next(self._frames)
            self._reached = shown.until
            if is_wanted(shown):
                self._held.append(shown._replace(frame=self._upright(shown.frame)))
            if shown.until == math.inf:
                self.duration = self._source.timeline().of_frames([shown.number]).duration

    def frame_numbers(self, seconds: ArrayLike) -> np.ndarray:
        return np.array([held.number for held in self._at(seconds)])

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, Planes]]:
        return enumerate(Planes.of(held.frame) for held in self._at(seconds))

    def pictures(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        for held in self._at(seconds):
            yield np.ascontiguousarray(held.frame.to_ndarray(format="rgb24")[: self.height, : self.width])

    def _at(self, seconds: ArrayLike) -> list[Shown]:
        times = np.asarray(seconds) + TOLERANCE
        found = [self._held[n] for n in np.searchsorted([held.until for held in self._held], times, "right")]
        assert all(held.since <= time for held, time in zip(found, times, strict=True)), "wind comes first"
        return found


@contextmanager
def open_reel(media: Media, max_short_side: int | None = None) -> Iterator[SourceReel]:
    with open_source(media) as (source, first, rest):
        yield SourceReel(media, source, chain([first], rest), Upright(first, source.pixel_aspect, max_short_side))
