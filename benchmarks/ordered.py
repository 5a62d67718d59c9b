"""Clips in order of time, as evaluation and the bank read them: one for every 30 frames, as in AVA.

The work on each clip, and the peer, are those of `clips`. Each video is several times longer than what we keep of it,
so no repeat finds its first frames decoded.
"""

import numpy as np

from benchmarks.clips import FRAMES, PEER, time_clips
from benchmarks.harness import print_result
from benchmarks.videos import VideoCopies, on_each_video


def measure(copies: VideoCopies) -> dict[str, float]:
    """Time clips that are 30 frames apart, and also 29."""
    count = len(copies.stored.timeline.starts)
    # At some rates, such as 25 frames a second, neighbouring clips read different halves of the frames.
    awkward = time_clips(copies, np.arange(FRAMES, count - FRAMES, 29), in_order=True)
    usual = time_clips(copies, np.arange(FRAMES, count - FRAMES, 30), in_order=True)
    return usual | {"ratio_with_odd_gaps": awkward["ratio"]}


if __name__ == "__main__":
    print_result("ordered", PEER, on_each_video(measure))
