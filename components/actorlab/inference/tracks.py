"""Following people from one keyframe to the next."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from actorlab.video.timeline import Gap, gaps_between

# In body sizes. Between keyframes a second apart, a walker's boxes no longer overlap, so overlap cannot be the test.
JITTER, PACE = 0.5, 1.0  # how far someone may be from where they were heading: at once, and more for each second
PATIENCE = 2.0  # seconds for which someone may go unseen, if keyframes are closer than that
TRACK = np.dtype([("number", int), ("seen", float), ("centre", float, 2), ("velocity", float, 2), ("size", float)])


class Tracker:
    """It goes by place, pace and size, and not by looks, so people who cross may swap tracks."""

    def __init__(self, aspect: float, gaps: Sequence[Gap] = ()) -> None:
        """`aspect` is the picture's width over its height. No track goes on across a long one of the video's `gaps`."""
        self._gaps = gaps
        self._scale, self._tracks, self._count = np.array([aspect, 1]), np.empty(0, TRACK), 0

    def link(self, seconds: float, boxes: np.ndarray) -> np.ndarray:
        """A track number for each box of the next keyframe."""
        passed = gaps_between(self._gaps, self._tracks["seen"].max(), seconds) if len(self._tracks) else ()
        if any(gap.end - gap.start > PATIENCE for gap in passed):
            self._tracks = self._tracks[:0]
        now, before = np.zeros(len(boxes), TRACK), self._tracks
        now["seen"], now["centre"] = seconds, (boxes[:, :2] + boxes[:, 2:]) / 2 * self._scale
        now["size"] = ((boxes[:, 2:] - boxes[:, :2]) * self._scale).max(axis=1).clip(1e-6)
        elapsed = (seconds - before["seen"])[:, None]
        expected = before["centre"] + before["velocity"] * elapsed
        distances = np.linalg.norm(expected[:, None] - now["centre"], axis=2) / before["size"][:, None]
        costs = distances + 2 * np.abs(np.log(now["size"] / before["size"][:, None]))
        # Whoever was seen most lately has the stronger claim.
        fits = (costs < JITTER + PACE * np.minimum(elapsed, PATIENCE)) / (1 + elapsed) / (1 + costs)
        old, new = linear_sum_assignment(fits, maximize=True)
        old, new = old[fits[old, new] > 0], new[fits[old, new] > 0]

        now["number"][new] = before["number"][old]
        step = (now["centre"][new] - expected[old]) / np.maximum(elapsed[old], 0.5)  # close keyframes are noisy
        now["velocity"][new] = before["velocity"][old] + step
        newcomers = np.setdiff1d(np.arange(len(now)), new)
        now["number"][newcomers] = self._count + np.arange(len(newcomers))
        self._count += len(newcomers)
        unseen = np.delete(before, old)
        self._tracks = np.append(now, unseen[seconds - unseen["seen"] < PATIENCE])
        return now["number"]
