"""Users' video files, read in order with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from actorlab.components.errors import Problem, UserError
from actorlab.components.video.timeline import Timeline

# Playlists are left out on purpose: they would open whatever other files they name.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,gif,yuv4mpegpipe"


class UnreadableVideo(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read the video {self.path}: {self.reason}"

    def as_problem(self) -> Problem:
        return Problem(str(self.path), None, self.reason, "Unreadable video", "replace the file with a whole copy.")


class Source:
    """One pass over a video, which learns its timeline on the way: headers lie about rates and lengths."""

    def __init__(self, path: Path, container: InputContainer) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise UnreadableVideo(path, "it has no video stream")
        self._path, self._container, self._stream = path, container, stream
        self._starts: list[float] = []
        self._end = 0.0
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)

    def frames(self) -> Iterator[av.VideoFrame]:
        """Every frame that a player shows, in its order."""
        # The player's clock starts with the earliest stream, which may be the sound.
        stream_start = float((self._stream.start_time or 0) * (self._stream.time_base or 0))
        self._end = max(0.0, stream_start - (self._container.start_time or 0) / av.time_base)
        shift = None
        for packet in self._packets():
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise UnreadableVideo(self._path, f"its picture is damaged near {self._end:.1f} s")
                start, shift = self._place(frame, shift)
                self._starts.append(start)
                self._end = start + self._length(frame)
                yield frame

    def timeline(self) -> Timeline:
        """The timeline of the frames read so far."""
        if not self._starts:
            raise UnreadableVideo(self._path, "it has no frames")
        return Timeline(np.round(self._starts, 6), round(self._end, 6))

    def _packets(self) -> Iterator[av.Packet]:
        entries = self._stream.index_entries
        if len(entries) and entries[len(entries) - 1].pos >= self._path.stat().st_size:
            raise UnreadableVideo(self._path, "the file is cut short")
        # A recording may begin between keyframes; nothing before the first one can be shown.
        return dropwhile(lambda packet: not packet.is_keyframe, self._container.demux(self._stream))

    def _place(self, frame: av.VideoFrame, shift: float | None) -> tuple[float, float | None]:
        """The frame's start on the player's clock, and that clock's offset from the file's."""
        if frame.best_effort_timestamp is None:
            return self._end, shift
        stamp = float(frame.best_effort_timestamp * (self._stream.time_base or 0))
        if shift is None or stamp + shift <= self._starts[-1]:  # the start, or a clock that restarts
            shift = self._end - stamp
        return stamp + shift, shift

    def _length(self, frame: av.VideoFrame) -> float:
        if frame.duration:
            return float(frame.duration * (self._stream.time_base or 0))
        return 1 / float(self._stream.guessed_rate or 25)


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Open a video. Any fault in it, now or while its frames are read, raises `UnreadableVideo`."""
    if not path.is_file():
        raise UnreadableVideo(path, "there is no such file")
    try:
        with av.open(path.absolute(), options={"format_whitelist": CONTAINERS}) as container:
            # Made-up timestamps follow decoding order, which is wrong for B-frames in AVI.
            container.flags &= ~av.container.Flags.gen_pts.value  # type: ignore[operator]
            yield Source(path, container)
    except av.FFmpegError as error:
        raise UnreadableVideo(path, f"it is damaged, cut short or not a video ({error.strerror})") from error


def read_timeline(path: Path) -> Timeline:
    with open_source(path) as source:
        for _ in source.frames():
            pass
        return source.timeline()
