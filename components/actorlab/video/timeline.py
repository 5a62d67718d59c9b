"""When each frame of a video is on screen."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# Matroska, and most label files, round times to milliseconds.
TOLERANCE = 1.001e-3


class GapCause(Enum):
    """The clip store saves each by its position here."""

    DAMAGED = "the picture is damaged"
    CUT_SHORT = "the file is cut short"
    NOT_RECORDED = "no frames were recorded"


class Gap(NamedTuple):
    """A span of a video that has no sound pictures."""

    start: float
    end: float
    cause: GapCause

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    @property
    def span(self) -> str:
        return f"from {round(self.start, 2):.12g} to {round(self.end, 2):.12g} s"


def gaps_between(gaps: Sequence[Gap], start: float, end: float) -> Sequence[Gap]:
    """Those of a video's gaps that overlap this span. A time just before a frame counts as that frame's."""
    first = bisect_right(gaps, start + TOLERANCE, key=lambda gap: gap.end)
    return gaps[first : bisect_right(gaps, end + TOLERANCE, key=lambda gap: gap.start)]


def gap_at(gaps: Sequence[Gap], seconds: float, duration: float) -> Gap | None:
    """The gap that holds this time. The very end of a video belongs to its last moment."""
    if seconds <= duration + TOLERANCE:
        seconds = min(seconds, duration - 2 * TOLERANCE)
    return next(iter(gaps_between(gaps, seconds, seconds)), None)


@dataclass(frozen=True)
class Timeline:
    """`starts[i]` is the second at which frame i appears; the last frame stays until `duration`.

    No frame stands for the time in `gaps`, which are in order. A source's timeline still counts its damaged frames.
    """

    starts: np.ndarray
    duration: float
    gaps: tuple[Gap, ...] = ()

    def frame_at(self, seconds: ArrayLike) -> np.ndarray:
        """The frames that a player shows at these times. Outside the video, its first or last frame."""
        appeared = np.searchsorted(self.starts, np.asarray(seconds) + TOLERANCE, side="right")
        return np.maximum(appeared - 1, 0)

    def nearest_frame(self, seconds: ArrayLike) -> np.ndarray:
        """As `frame_at`, but in a gap the frame at its nearer edge, so that no clip reaches across a long one."""
        return self._with_gaps_shared.frame_at(seconds) if self.gaps else self.frame_at(seconds)

    def gap_at(self, seconds: float) -> Gap | None:
        return gap_at(self.gaps, seconds, self.duration)

    def start_of(self, frames: np.ndarray) -> np.ndarray:
        """When these frames appear. One that the video lacks gets a time outside it, which the checks report."""
        count = len(self.starts)
        beyond = np.where(frames < 0, frames, frames + 1) * self.duration / count
        return np.where((frames >= 0) & (frames < count), self.starts[frames.clip(0, count - 1)], beyond)

    def of_frames(self, numbers: Sequence[int]) -> Timeline:
        """The timeline of a run of sound frames, with any gap that follows the last."""
        end = float(np.append(self.starts, self.duration)[numbers[-1] + 1])
        end = max([end, *(gap.end for gap in self.gaps if gap.start == end)])
        return Timeline(self.starts[numbers], end, tuple(gap for gap in self.gaps if gap.end <= end))

    @cached_property
    def _with_gaps_shared(self) -> Timeline:
        middles = {gap.end: gap.middle for gap in self.gaps}
        return Timeline(np.array([middles.get(start, start) for start in self.starts.tolist()]), self.duration)
