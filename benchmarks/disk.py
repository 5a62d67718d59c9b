"""The size of the clip store, against JPEG frames of the same resolution. `psnr_db` is ours against the source."""

import os
import sys
import tempfile
from pathlib import Path

import av
import numpy as np

from actorlab.video.frames import FrameNormalizer, YuvPlanes
from actorlab.video.store import entry_files
from benchmarks.harness import print_result
from benchmarks.videos import VideoCopies, on_each_video

MIN_PSNR = 42


def psnr(copies: VideoCopies) -> float:
    """Return the PSNR of the stored video against its source, over all three planes."""
    with av.open(copies.source) as container:
        frames = container.decode(video=0)
        upright = FrameNormalizer(first := next(frames), 1, 480)
        originals = [upright(frame) for frame in (first, *frames)]
    errors = [
        np.mean(np.concatenate([np.subtract(a, b, dtype=int).ravel() for a, b in zip(*pair, strict=True)]) ** 2)
        for number, stored in copies.stored.planes(copies.stored.timeline.starts)
        for pair in [(stored, YuvPlanes.of(originals[number]))]
    ]
    return 10 * np.log10(255**2 / np.mean(errors))


def measure(*videos: VideoCopies) -> dict[str, float]:
    """Compare the sizes of both copies of these videos, and check the store's quality."""
    ours = np.array([sum(file.stat().st_size for file in entry_files(one.stored.entry)) for one in videos])
    peers = np.array([sum(file.stat().st_size for file in one.frames.iterdir()) for one in videos])
    qualities, ratios = list(map(psnr, videos)), peers / ours
    if np.mean(qualities) < MIN_PSNR:
        sys.exit(f"The store is only {np.mean(qualities):.1f} dB from {videos[0].source}.")
    figures = {"ratio": peers.sum() / ours.sum(), "ratio_min": ratios.min(), "ratio_max": ratios.max()}
    figures |= {"psnr_db": np.mean(qualities), "psnr_db_min": min(qualities)}
    return {name: round(float(value), 1) for name, value in figures.items()}


def main() -> None:
    inputs = on_each_video(measure)
    if "ACTORLAB_TEST_DATA" in os.environ:
        clips = sorted(Path(os.environ["ACTORLAB_TEST_DATA"], "data/jhmdb/videos").rglob("*.mp4"))[::20]
        with tempfile.TemporaryDirectory() as scratch:
            inputs["jhmdb"] = measure(*(VideoCopies.of(clip, Path(scratch, str(n))) for n, clip in enumerate(clips)))
    print_result("disk", "JPEG frames of quality 95", inputs)


if __name__ == "__main__":
    main()
