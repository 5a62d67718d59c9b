"""The video again, with its people and their actions drawn on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, compress
from pathlib import Path

import av
import numpy as np
from PIL import Image

from actorlab.inference.moments import Moment
from actorlab.inference.writers.tables import Writer
from actorlab.reports.drawing import COLOURS, draw_boxes
from actorlab.video.crops import even, scaled_size
from actorlab.video.media import Media
from actorlab.video.pictures import Upright
from actorlab.video.source import open_source, shown_frames
from actorlab.video.timeline import TOLERANCE

SMALLEST, LARGEST = 480, 1080  # short sides: the labels must be legible, and drawing must keep up
TICK = Fraction(1, 90_000)
LONGEST_GAP = 3600  # seconds. A longer one is shortened, as MP4 cannot show a frame for many hours.


@contextmanager
def rendering(path: Path, media: Media, classes: Sequence[str]) -> Iterator[Writer]:
    """H.264 with no sound. It decodes the source for itself, as a model with context answers long after it looks.

    A gap in the source is black.
    """
    with open_source(media) as (source, first, rest), av.open(path, "w", "mp4", {"movflags": "faststart"}) as container:
        upright = Upright(first, source.pixel_aspect, LARGEST)
        sides = upright.width, upright.height
        stream = container.add_stream(
            "libx264", options={"preset": "superfast", "x264-params": "colormatrix=smpte170m"}
        )
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width, stream.cctx.height = even(np.maximum(sides, scaled_size(*sides, SMALLEST, LARGEST)))
        stream.cctx.time_base, stream.cctx.thread_type = TICK, "FRAME"  # so that it encodes while we draw
        frames = shown_frames(media, source, chain([first], rest))
        shown, before, gaps_passed, skipped = next(frames, None), None, 0, 0.0

        def encode(image: Image.Image, seconds: float) -> None:
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            frame.pts, frame.time_base = round((seconds - skipped) / TICK), TICK
            container.mux(stream.encode(frame))

        def write(after: Moment | None) -> None:
            nonlocal shown, before, gaps_passed, skipped
            while shown and (seconds := source.starts[shown.number]) < (after.seconds if after else np.inf):
                for gap in source.gaps[gaps_passed:]:
                    if gap.end <= seconds + TOLERANCE:
                        encode(Image.new("RGB", (stream.cctx.width, stream.cctx.height)), gap.start)
                        before, gaps_passed = None, gaps_passed + 1
                        skipped += max(0, gap.end - gap.start - LONGEST_GAP)
                image = Image.fromarray(
                    upright(shown.frame).to_ndarray(width=stream.cctx.width, height=stream.cctx.height, format="rgb24")
                )
                encode(_drawn(image, seconds, before, after, classes), seconds)
                shown = next(frames, None)
            before = after

        yield write
        write(None)
        container.mux(stream.encode())


def _drawn(
    image: Image.Image, seconds: float, before: Moment | None, after: Moment | None, classes: Sequence[str]
) -> Image.Image:
    """With the nearer keyframe's people and actions. Someone who is on both glides from one box to the other."""
    nearer, other = (before, after) if before and (seconds < before.end or not after) else (after, before)
    if nearer is None or (after and seconds < nearer.start):
        return image
    boxes = nearer.boxes.copy()
    if other:
        _, mine, theirs = np.intersect1d(nearer.tracks, other.tracks, return_indices=True)
        boxes[mine] += (
            (other.boxes[theirs] - boxes[mine]) * (seconds - nearer.seconds) / (other.seconds - nearer.seconds)
        )
    labels = [list(compress(classes, doing)) for doing in nearer.doing]
    return draw_boxes(image, boxes, [COLOURS[track % len(COLOURS)] for track in nearer.tracks], labels)
