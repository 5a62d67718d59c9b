"""Users' video files, read in order with PyAV."""

import math
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile, pairwise
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from actorlab.components.video.media import Media, UnreadableVideo
from actorlab.components.video.stills import ImageSource
from actorlab.components.video.timeline import TOLERANCE, Timeline

# Playlists are left out on purpose: they would open whatever other files they name.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,gif,yuv4mpegpipe"
# How far a Matroska file's packets may end before the length in its header, in seconds.
HEADER_SLACK = 1.0


class VideoSource:
    """One pass over a video, which learns its timeline on the way: headers lie about rates and lengths."""

    def __init__(self, path: Path, container: InputContainer) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise UnreadableVideo(path, "it has no video stream")
        self._path, self._container, self._stream = path, container, stream
        self._tick = float(stream.time_base or 0)
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self.starts = array("d")
        # The player's clock starts with the earliest stream, which may be the sound.
        self._end = max(0.0, (stream.start_time or 0) * self._tick - (container.start_time or 0) / av.time_base)
        self._shift: float | None = None  # from the file's clock to the player's

    def frames(self) -> Iterator[av.VideoFrame]:
        """Every frame that a player shows, in its order."""
        # A recording may begin between keyframes; nothing before the first one can be shown.
        for packet in dropwhile(lambda packet: not packet.is_keyframe, self._packets()):
            for frame in packet.decode():
                assert isinstance(frame, av.VideoFrame)
                if frame.is_corrupt:
                    raise UnreadableVideo(self._path, f"its picture is damaged near {self._end:.1f} s")
                self.starts.append(self._start_of(frame))
                self._end = self.starts[-1] + self._length(frame.duration)
                yield frame

    def timeline(self) -> Timeline:
        """The timeline of the frames read so far."""
        return Timeline(np.round(self.starts, 6), round(self._end, 6))

    def skip_to_end(self) -> float:
        """After the first frame: the duration, to within a frame or two, from the last packets alone."""
        self._container.seek((self._container.start_time or 0) + (self._container.duration or 0))
        ends = [
            (packet.pts or packet.dts or 0) * self._tick + (self._shift or 0) + self._length(packet.duration)
            for packet in self._packets()
            if packet.size and not packet.is_discard
        ]
        return round(max([self._end, *ends]), 6)

    def _packets(self) -> Iterator[av.Packet]:
        """The video's packets. Each container shows in its own way that a file was cut short."""
        cut_short = UnreadableVideo(self._path, "the file is cut short")
        entries, kind = self._stream.index_entries, self._container.format.name
        if len(entries) and entries[len(entries) - 1].pos >= self._path.stat().st_size:
            raise cut_short
        reached = 0.0
        for packet in self._container.demux():
            if packet.pts is not None:
                reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index == self._stream.index:
                if packet.is_corrupt and kind != "mpegts":  # there, it marks a join between recordings
                    raise cut_short
                yield packet
        if "matroska" in kind and reached + HEADER_SLACK < (self._container.duration or 0) / av.time_base:
            raise cut_short

    def _start_of(self, frame: av.VideoFrame) -> float:
        if frame.best_effort_timestamp is None:  # the last frames of an AVI keep the pace of those before
            return 2 * self.starts[-1] - self.starts[-2] if len(self.starts) > 1 else self._end
        stamp = frame.best_effort_timestamp * self._tick
        if self._shift is None or stamp + self._shift <= self.starts[-1]:  # the start, or a clock that restarts
            self._shift = self._end - stamp
        return stamp + self._shift

    def _length(self, ticks: int | None) -> float:
        return ticks * self._tick if ticks else 1 / float(self._stream.guessed_rate or 25)


Source = VideoSource | ImageSource


@contextmanager
def open_source(media: Media) -> Iterator[tuple[Source, av.VideoFrame, Iterator[av.VideoFrame]]]:
    """The source, its first frame, and the frames after it. Any fault, now or later, raises `UnreadableVideo`."""
    path = media.path
    if not path.exists():
        raise UnreadableVideo(path, "there is no such file")
    if media.is_still or path.is_dir():
        yield _started(ImageSource(media), path)
        return
    try:
        with av.open(path.absolute(), options={"format_whitelist": CONTAINERS}) as container:
            # Made-up timestamps follow decoding order, which is wrong for B-frames in AVI.
            container.flags &= ~av.container.Flags.gen_pts.value
            yield _started(VideoSource(path, container), path)
    except av.FFmpegError as error:
        if error.filename not in (None, "<none>", str(path.absolute())) and isinstance(error, OSError):
            raise  # about a file that the caller is writing, such as a full disk
        raise UnreadableVideo(path, f"it is damaged, cut short or not a video ({error.strerror})") from error


class Shown(NamedTuple):
    number: int
    since: float  # the first frame also stands for all time before it, and the last for all time after
    until: float
    frame: av.VideoFrame


def shown_frames(media: Media, source: Source, frames: Iterator[av.VideoFrame]) -> Iterator[Shown]:
    """Of all the source's `frames`, those that are shown from `media.start` to `media.end`."""
    start, end, since = media.start or 0, math.inf if media.end is None else media.end, -math.inf
    for number, (frame, following) in enumerate(pairwise(chain(frames, [None]))):
        assert frame is not None
        until = math.inf if following is None else round(source.starts[number + 1], 6)
        if following is None or until > end + TOLERANCE:
            yield Shown(number, since, math.inf, frame)
            return
        if until > start + TOLERANCE:
            yield Shown(number, since, until, frame)
            since = until


def _started(source: Source, path: Path) -> tuple[Source, av.VideoFrame, Iterator[av.VideoFrame]]:
    frames = source.frames()
    first = next(frames, None)
    if first is None:
        raise UnreadableVideo(path, "it has no frames")
    return source, first, frames
