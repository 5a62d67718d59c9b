"""When each frame of a video is on screen."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# Matroska, and most label files, round times to milliseconds.
TIME_TOLERANCE = 1.001e-3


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
    first = bisect_right(gaps, start + TIME_TOLERANCE, key=lambda gap: gap.end)
    return gaps[first : bisect_right(gaps, end + TIME_TOLERANCE, key=lambda gap: gap.start)]


def gap_at(gaps: Sequence[Gap], seconds: float, duration: float) -> Gap | None:
    """The gap that holds this time. The very end of a video belongs to its last moment."""
    if seconds <= duration + TIME_TOLERANCE:
        seconds = min(seconds, duration - 2 * TIME_TOLERANCE)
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
        appeared = np.searchsorted(self.starts, np.asarray(seconds) + TIME_TOLERANCE, side="right")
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


# JOINED: Placing a video's frames in time, though its timestamps may restart, jump or be missing.

# A pause is a jump only if it is long in seconds, and long beside the frames around it: a time-lapse has none.
LONGEST_PAUSE, LONGEST_PAUSE_IN_FRAMES, NEIGHBOURS = 5.0, 5, 3
# In a file that has run faster than this, every long pause is a jump, though the recorder woke for a frame between two.
SHORTEST_TIME_LAPSE_STEP = 0.5
# MPEG's transport and program streams must have a timestamp every 0.7 s, and their clock wraps after 26.5 hours.
MPEG_FORMATS, LONGEST_MPEG_PAUSE, MPEG_PERIOD = ("mpegts", "mpeg"), 2.0, 2**33 / 90_000


class TimelineBuilder:
    """Turns the timestamps of a file's frames into a timeline. All times are in seconds."""

    def __init__(self, container_format: str, origin: float, first_start: float) -> None:
        """`origin` is the timestamp at which a player starts, and `first_start` is the time of the first picture."""
        self._is_mpeg = container_format in MPEG_FORMATS
        self._longest_pause = LONGEST_MPEG_PAUSE if self._is_mpeg else LONGEST_PAUSE
        self._origin, self.end = origin, first_start
        self.shift: float | None = None  # from the file's timestamps to the timeline
        self._video_step: float | None = None  # between frames before a pause, if that was ordinary video
        self.starts, self.gaps = array("d"), list[Gap]()

    def timeline(self) -> Timeline:
        return Timeline(np.round(self.starts, 6), round(self.end, 6), tuple(self.gaps))

    def add(self, stamp: float | None, length: float, lost: int, later_stamps: Callable[[], Sequence[float]]) -> None:
        """Place a sound frame, and the `lost` damaged frames before it. `later_stamps` is called only at a jump."""
        start = self._start_of(stamp, length, lost, later_stamps)
        if lost:
            self._add_damaged(lost, start)
        elif start - (previous := self.starts[-1] if self.starts else 0) > self._longest_pause:
            after = np.diff([stamp or 0, *later_stamps()]).tolist()
            if not self.starts:
                self._add_gap(0, start, GapCause.NOT_RECORDED)
            else:
                usual = median_low(self._latest_steps() or [min(length, 1)])
                if len(self.starts) > 1 and usual < SHORTEST_TIME_LAPSE_STEP:
                    self._video_step = usual
                if self._video_step or self._is_jump(start - previous, self._latest_steps(), after):
                    self._add_gap(previous + (self._video_step or usual), start, GapCause.NOT_RECORDED)
        self.starts.append(start)
        self.end = start + length

    def finish(self, lost: int, length: float, stated_end: float | None) -> None:
        """After the last sound frame. `stated_end` is where a file that is cut short says that it ends."""
        if not self.starts:
            return
        if lost or stated_end is not None:
            end = max(self.end + lost * length, stated_end or 0)
            self._add_damaged(lost, end, GapCause.DAMAGED if stated_end is None else GapCause.CUT_SHORT)
            self.end = end
        elif self._is_jump(self.end - self.starts[-1], self._latest_steps(), []):
            self._add_gap(self._usual_end(), self.end, GapCause.NOT_RECORDED)

    def seconds_shown(self, stamps: Sequence[float]) -> float:
        """The time that frames with these timestamps cover, without its jumps."""
        steps = [step for step in np.diff(stamps).tolist() if step > 0]
        return sum(
            step
            for n, step in enumerate(steps)
            if not self._is_jump(step, steps[max(0, n - NEIGHBOURS) : n], steps[n + 1 : n + 1 + NEIGHBOURS])
        )

    def _start_of(
        self, stamp: float | None, length: float, lost: int, later_stamps: Callable[[], Sequence[float]]
    ) -> float:
        expected = self.end + lost * length
        if stamp is None:  # a raw stream has none, and the last frames of an AVI keep the pace of those before
            return self.starts[-1] + (lost + 1) * self._latest_steps()[-1] if len(self.starts) > 1 else expected
        if self.shift is None:
            self.shift = -self._origin if lost and stamp - self._origin > self.end else expected - stamp
            return stamp + self.shift
        previous = self.starts[-1]
        step = stamp + self.shift - previous
        if abs(step) > self._longest_pause and (later := later_stamps()):
            both_steps = later[0] + self.shift - previous
            if 0 < both_steps <= self._longest_pause:  # only this frame's timestamp is wrong
                return previous + both_steps / 2
        # FFmpeg takes an MPEG clock that goes back by over a minute for one that has wrapped.
        if step <= 0 or (self._is_mpeg and step > MPEG_PERIOD / 2):
            self.shift = expected - stamp
        return stamp + self.shift

    def _is_jump(self, step: float, before: Sequence[float], after: Sequence[float]) -> bool:
        return step > self._longest_pause and step > LONGEST_PAUSE_IN_FRAMES * max(
            (median_low(steps) for steps in (before, after) if steps), default=step
        )

    def _latest_steps(self) -> list[float]:
        return np.diff(self.starts[-NEIGHBOURS - 1 :]).tolist()

    def _usual_end(self) -> float:
        """Of the latest frame. MP4 gives a frame the whole pause that follows it as its length."""
        steps = self._latest_steps()
        return min(self.end, self.starts[-1] + median_low(steps)) if steps else self.end

    def _add_damaged(self, count: int, end: float, cause: GapCause = GapCause.DAMAGED) -> None:
        """Damaged frames stay in the timeline, so that those after them keep their numbers."""
        start = min(self._usual_end(), (self.starts[-1] + end) / 2) if self.starts else 0
        self.starts.extend(np.linspace(start, end, count, endpoint=False))
        self._add_gap(start, end, cause)

    def _add_gap(self, start: float, end: float, cause: GapCause) -> None:
        if (start := round(start, 6)) < (end := round(end, 6)):
            self.gaps.append(Gap(start, end, cause))
