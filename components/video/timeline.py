"""When each frame of a video is on screen."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# Matroska, and most label files, round times to milliseconds.
TOLERANCE = 1.001e-3


@dataclass(frozen=True)
class Timeline:
    """`starts[i]` is the second at which frame i appears; the last frame stays until `duration`."""

    starts: np.ndarray
    duration: float

    def frame_at(self, seconds: ArrayLike) -> np.ndarray:
        """The frames that a player shows at these times. Outside the video, its first or last frame."""
        appeared = np.searchsorted(self.starts, np.asarray(seconds) + TOLERANCE, side="right")
        return np.maximum(appeared - 1, 0)

    def start_of(self, frames: np.ndarray) -> np.ndarray:
        """When these frames appear. One that the video lacks gets a time outside it, which the checks report."""
        count = len(self.starts)
        beyond = np.where(frames < 0, frames, frames + 1) * self.duration / count
        return np.where((frames >= 0) & (frames < count), self.starts[frames.clip(0, count - 1)], beyond)

    def between(self, first: int, last: int) -> Timeline:
        """Of these frames and those between them."""
        return Timeline(self.starts[first : last + 1], float(np.append(self.starts, self.duration)[last + 1]))
