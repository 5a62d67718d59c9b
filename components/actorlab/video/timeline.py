"""Timelines, which say when each frame of a video is displayed, and how one is built from unreliable timestamps."""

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

# A pause is a jump only if it is long in seconds, and long compared with the frames around it: a time-lapse has none.
MAX_PAUSE, MAX_PAUSE_IN_FRAMES, NEIGHBOURS = 5.0, 5, 3
# Once frames have come faster than this, every long pause is a jump, even if a lone frame lies between two pauses.
MIN_TIME_LAPSE_STEP = 0.5
# MPEG's transport and program streams must have a timestamp every 0.7 s, and their clock wraps after 26.5 hours.
MPEG_FORMATS, MAX_MPEG_PAUSE, MPEG_PERIOD = ("mpegts", "mpeg"), 2.0, 2**33 / 90_000


@dataclass(frozen=True)
class Timeline:
    """The times at which a video's frames are displayed.

    `starts[i]` is the second at which frame i appears, and the last frame stays until `duration`. No frame covers the
    time in `gaps`, which are sorted. The timeline of a source still counts its damaged frames.
    """

    starts: np.ndarray
    duration: float
    gaps: tuple[Gap, ...] = ()

    def frame_at(self, seconds: ArrayLike) -> np.ndarray:
        """Return the numbers of the frames displayed at these times. Outside the video, that is its first or last."""
        appeared = np.searchsorted(self.starts, np.asarray(seconds) + TIME_TOLERANCE, side="right")
        return np.maximum(appeared - 1, 0)

    def nearest_frame(self, seconds: ArrayLike) -> np.ndarray:
        """Like `frame_at`, but a time in a gap gets the frame at the nearer edge, so no clip crosses a long gap."""
        return self._with_gaps_split.frame_at(seconds) if self.gaps else self.frame_at(seconds)

    def gap_at(self, seconds: float) -> Gap | None:
        """Return the gap that contains a time, if any."""
        return gap_at(self.gaps, seconds, self.duration)

    def start_of(self, frames: np.ndarray) -> np.ndarray:
        """Return the times at which these frames appear.

        A frame that the video lacks gets a time outside the video, which the dataset checks then report.
        """
        count = len(self.starts)
        beyond = np.where(frames < 0, frames, frames + 1) * self.duration / count
        return np.where((frames >= 0) & (frames < count), self.starts[frames.clip(0, count - 1)], beyond)

    def of_frames(self, numbers: Sequence[int]) -> Timeline:
        """Return the timeline of a sequence of intact frames, including any gap that follows the last."""
        end = float(np.append(self.starts, self.duration)[numbers[-1] + 1])
        end = max([end, *(gap.end for gap in self.gaps if gap.start == end)])
        return Timeline(self.starts[numbers], end, tuple(gap for gap in self.gaps if gap.end <= end))

    @cached_property
    def _with_gaps_split(self) -> Timeline:
        middles = {gap.end: gap.middle for gap in self.gaps}
        return Timeline(np.array([middles.get(start, start) for start in self.starts.tolist()]), self.duration)


class GapCause(Enum):
    """Why a span of a video has no frames. The clip store saves a cause as its position here, so keep the order."""

    DAMAGED = "the picture is damaged"
    CUT_SHORT = "the file is cut short"
    NOT_RECORDED = "no frames were recorded"


class Gap(NamedTuple):
    """A span of a video, in seconds, that has no intact frames."""

    start: float
    end: float
    cause: GapCause

    @property
    def middle(self) -> float:
        """The time halfway through the gap."""
        return (self.start + self.end) / 2

    @property
    def span(self) -> str:
        """The gap as a phrase for messages, such as "from 2 to 3 s"."""
        return f"from {round(self.start, 2):.12g} to {round(self.end, 2):.12g} s"


def gaps_between(gaps: Sequence[Gap], start: float, end: float) -> Sequence[Gap]:
    """Return those of a video's sorted gaps that overlap a span. A time just before a frame counts as that frame's."""
    first = bisect_right(gaps, start + TIME_TOLERANCE, key=lambda gap: gap.end)
    return gaps[first : bisect_right(gaps, end + TIME_TOLERANCE, key=lambda gap: gap.start)]


def gap_at(gaps: Sequence[Gap], seconds: float, duration: float) -> Gap | None:
    """Return the gap that contains a time, if any. The very end of a video counts as part of its last frame or gap."""
    if seconds <= duration + TIME_TOLERANCE:
        seconds = min(seconds, duration - 2 * TIME_TOLERANCE)
    return next(iter(gaps_between(gaps, seconds, seconds)), None)


class TimelineBuilder:
    """Builds a `Timeline` frame by frame, from timestamps that may restart, jump or be missing.

    All times are in seconds. `origin` is the timestamp at which a player starts, and `first_start` is the time of the
    first frame.
    """

    def __init__(self, container_format: str, origin: float, first_start: float) -> None:
        self._is_mpeg = container_format in MPEG_FORMATS
        self._max_pause = MAX_MPEG_PAUSE if self._is_mpeg else MAX_PAUSE
        self._origin, self.end = origin, first_start
        self.shift: float | None = None  # added to the file's timestamps to give the timeline's
        self._video_step: float | None = None  # the time between frames before a pause, unless that was a time-lapse
        self.starts, self.gaps = array("d"), list[Gap]()

    def timeline(self) -> Timeline:
        """Return the timeline of the frames added so far."""
        return Timeline(np.round(self.starts, 6), round(self.end, 6), tuple(self.gaps))

    def add(
        self, timestamp: float | None, length: float, lost: int, next_timestamps: Callable[[], Sequence[float]]
    ) -> None:
        """Add an intact frame, and the `lost` damaged frames before it. `next_timestamps` is called only at a jump."""
        start = self._start_of(timestamp, length, lost, next_timestamps)
        if lost:
            self._add_damaged(lost, start)
        elif start - (previous := self.starts[-1] if self.starts else 0) > self._max_pause:
            after = np.diff([timestamp or 0, *next_timestamps()]).tolist()
            if not self.starts:
                self._add_gap(0, start, GapCause.NOT_RECORDED)
            else:
                usual = median_low(self._latest_steps() or [min(length, 1)])
                if len(self.starts) > 1 and usual < MIN_TIME_LAPSE_STEP:
                    self._video_step = usual
                if self._video_step or self._is_jump(start - previous, self._latest_steps(), after):
                    self._add_gap(previous + (self._video_step or usual), start, GapCause.NOT_RECORDED)
        self.starts.append(start)
        self.end = start + length

    def finish(self, lost: int, length: float, stated_end: float | None) -> None:
        """End the timeline after the last intact frame. `stated_end` is where a truncated file claims to end."""
        if not self.starts:
            return
        if lost or stated_end is not None:
            end = max(self.end + lost * length, stated_end or 0)
            self._add_damaged(lost, end, GapCause.DAMAGED if stated_end is None else GapCause.CUT_SHORT)
            self.end = end
        elif self._is_jump(self.end - self.starts[-1], self._latest_steps(), []):
            self._add_gap(self._usual_end(), self.end, GapCause.NOT_RECORDED)

    def seconds_covered(self, timestamps: Sequence[float]) -> float:
        """Return the time that frames with these timestamps cover, not counting jumps."""
        steps = [step for step in np.diff(timestamps).tolist() if step > 0]
        return sum(
            step
            for n, step in enumerate(steps)
            if not self._is_jump(step, steps[max(0, n - NEIGHBOURS) : n], steps[n + 1 : n + 1 + NEIGHBOURS])
        )

    def _start_of(
        self, timestamp: float | None, length: float, lost: int, next_timestamps: Callable[[], Sequence[float]]
    ) -> float:
        expected = self.end + lost * length
        if timestamp is None:  # a raw stream has none, and the last frames of an AVI keep the pace of those before
            return self.starts[-1] + (lost + 1) * self._latest_steps()[-1] if len(self.starts) > 1 else expected
        if self.shift is None:
            self.shift = -self._origin if lost and timestamp - self._origin > self.end else expected - timestamp
            return timestamp + self.shift
        previous = self.starts[-1]
        step = timestamp + self.shift - previous
        if abs(step) > self._max_pause and (later := next_timestamps()):
            both_steps = later[0] + self.shift - previous
            if 0 < both_steps <= self._max_pause:  # only this frame's timestamp is wrong
                return previous + both_steps / 2
        # FFmpeg takes an MPEG clock that goes back by over a minute for one that has wrapped.
        if step <= 0 or (self._is_mpeg and step > MPEG_PERIOD / 2):
            self.shift = expected - timestamp
        return timestamp + self.shift

    def _is_jump(self, step: float, before: Sequence[float], after: Sequence[float]) -> bool:
        """A long step with no other around it is a jump too, as nothing shows the video to be a time-lapse."""
        return step > self._max_pause and step > MAX_PAUSE_IN_FRAMES * max(
            (median_low(steps) for steps in (before, after) if steps), default=0
        )

    def _latest_steps(self) -> list[float]:
        return np.diff(self.starts[-NEIGHBOURS - 1 :]).tolist()

    def _usual_end(self) -> float:
        """Return when the latest frame would end at the usual rate. In MP4 its length includes any pause after it."""
        steps = self._latest_steps()
        return min(self.end, self.starts[-1] + median_low(steps)) if steps else self.end

    def _add_damaged(self, count: int, end: float, cause: GapCause = GapCause.DAMAGED) -> None:
        """Add a gap of damaged frames. They stay in the timeline, so that later frames keep their numbers."""
        start = min(self._usual_end(), (self.starts[-1] + end) / 2) if self.starts else 0
        self.starts.extend(np.linspace(start, end, count, endpoint=False))
        self._add_gap(start, end, cause)

    def _add_gap(self, start: float, end: float, cause: GapCause) -> None:
        if (start := round(start, 6)) < (end := round(end, 6)):
            self.gaps.append(Gap(start, end, cause))
