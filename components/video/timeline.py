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
