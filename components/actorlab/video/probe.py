"""The size and length of source videos, learnt without storing them."""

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

EVERY_FRAME = math.inf


@dataclass(frozen=True)
class VideoInfo:
    media: Media
    width: int
    height: int
    duration: float
    timeline: Timeline | None  # known only where every frame was decoded

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """Those that are known. A file that is cut short is always decoded."""
        return self.timeline.gaps if self.timeline else ()


def probe_videos(
    media: Mapping[str, Media], last_labels: Mapping[str, float]
) -> tuple[dict[str, VideoInfo], dict[str, UnreadableVideo]]:
    """The videos that can be read, and what is wrong with the rest.

    A look at both ends of a video is enough if it reaches its last label. Otherwise, or for a
    label at `EVERY_FRAME`, the whole video is decoded, so that no verdict rests on a guess.
    """
    sound, unreadable = {}, {}
    pool = ThreadPoolExecutor(cpu_count())
    try:
        readings = {name: pool.submit(probe, one, last_labels.get(name, 0)) for name, one in media.items()}
        with progress_bar("Reading videos", len(media), "video") as bar:
            for name, reading in readings.items():
                try:
                    sound[name] = reading.result()
                except UnreadableVideo as error:
                    unreadable[name] = error
                bar.update()
    finally:
        pool.shutdown(cancel_futures=True)
    return sound, unreadable


def probe(media: Media, last_label: float) -> VideoInfo:
    if last_label != EVERY_FRAME:
        with suppress(UnreadableVideo), open_source(media) as (source, first, _):
            size = FrameNormalizer(first, source.pixel_aspect, None)
            if (duration := source.skip_to_end()) is not None and duration > last_label:
                return VideoInfo(media, size.width, size.height, duration, None)
    with open_source(media) as (source, first, rest):
        size = FrameNormalizer(first, source.pixel_aspect, None)
        for _ in rest:
            pass
        timeline = source.timeline()
    return VideoInfo(media, size.width, size.height, timeline.duration, timeline)


def estimate_size(media: Media) -> tuple[int, float]:
    """The pixels of a video file's first picture, and about how many seconds have pictures. It decodes no more."""
    with open_source(media) as (source, first, _):
        assert isinstance(source, VideoSource)
        size = FrameNormalizer(first, source.pixel_aspect, None)
        return size.width * size.height, source.skim()
