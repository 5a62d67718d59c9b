"""Probing source videos for their size and duration, without storing them."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from os import cpu_count

from actorlab.core.progress import progress_bar
from actorlab.video.frames import FrameNormalizer
from actorlab.video.media import Media, UnreadableVideo
from actorlab.video.source import VideoSource, open_source
from actorlab.video.timeline import Gap, Timeline

EVERY_FRAME = math.inf  # as `last_label`, it forces the whole video to be decoded


@dataclass(frozen=True)
class VideoInfo:
    """A video's upright size in pixels, its duration in seconds and, if it was fully decoded, its timeline."""

    media: Media
    width: int
    height: int
    duration: float
    timeline: Timeline | None

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """The gaps that are known. A file that is cut short is always decoded, so its gap is among them."""
        return self.timeline.gaps if self.timeline else ()


def probe(media: Media, last_label: float) -> VideoInfo:
    """Measure one video, or raise `UnreadableVideo`.

    Reading both ends of the video is enough if it lasts beyond `last_label` seconds. Otherwise, or if `last_label` is
    `EVERY_FRAME`, the whole video is decoded, so that no label is rejected on a guess.
    """
    if last_label != EVERY_FRAME:
        with suppress(UnreadableVideo), open_source(media) as (source, first, _):
            size = FrameNormalizer(first, source.pixel_aspect, None)
            if (duration := source.skip_to_end()) is not None and duration > last_label:
                return VideoInfo(media, size.width, size.height, duration, None)
    with open_source(media) as (source, first, frames):
        size = FrameNormalizer(first, source.pixel_aspect, None)
        for _ in frames:
            pass
        timeline = source.timeline()
    return VideoInfo(media, size.width, size.height, timeline.duration, timeline)


def probe_videos(
    media: Mapping[str, Media], last_labels: Mapping[str, float]
) -> tuple[dict[str, VideoInfo], dict[str, UnreadableVideo]]:
    """Probe many videos in parallel. Return the readable ones, and the errors of the rest, both by name.

    `last_labels` has the time of each video's last label; see `probe`.
    """
    readable, unreadable = {}, {}
    pool = ThreadPoolExecutor(cpu_count())
    try:
        futures = {name: pool.submit(probe, one, last_labels.get(name, 0)) for name, one in media.items()}
        with progress_bar("Reading videos", len(media), "video") as bar:
            for name, future in futures.items():
                try:
                    readable[name] = future.result()
                except UnreadableVideo as error:
                    unreadable[name] = error
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)
    return readable, unreadable


def estimate_size(media: Media) -> tuple[int, float]:
    """Return the pixels in a video file's first frame, and about how many seconds have frames.

    Only the first frame is decoded.
    """
    with open_source(media) as (source, first, _):
        assert isinstance(source, VideoSource)
        size = FrameNormalizer(first, source.pixel_aspect, None)
        return size.width * size.height, source.estimate_seconds()
