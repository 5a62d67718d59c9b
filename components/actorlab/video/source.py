"""Image files as a video."""

import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from PIL import Image, ImageOps

from actorlab.video.decoding import Decoded, Decoder
from actorlab.video.media import Media, UnreadableVideo
from actorlab.video.timeline import NEIGHBOURS, TIME_TOLERANCE, Gap, GapCause, Timeline, TimelineBuilder


class ImageSource:
    """A folder of numbered frames, or a still image, which is shown for one second."""

    pixel_aspect = 1.0

    def __init__(self, media: Media) -> None:
        if not media.is_still and not media.fps:
            raise UnreadableVideo(media.path, "it is a folder of frames, which needs their rate: import with --fps")
        files = {0: media.path} if media.is_still else numbered_frames(media)
        numbers, fps = list(files) or [0], 1.0 if media.is_still else media.fps or 1.0
        self._files = list(files.values())
        # When each picture appears, and then when the last one ends.
        self._times = (np.array([*numbers, numbers[-1] + frame_step(numbers)]) - first_frame_number(numbers)) / fps
        self.starts: list[float] = []
        self.gaps: list[Gap] = []

    def frames(self) -> Iterator[av.VideoFrame]:
        """The pictures that can be read. The others leave gaps."""
        unreadable = 0
        for (start, end), path in zip(pairwise(self._times.round(6).tolist()), self._files, strict=False):
            self.starts.append(start)
            try:
                picture = _load(path)
            except UnreadableVideo:
                if (unreadable := unreadable + 1) == len(self._files):
                    raise
                since = self.gaps.pop().start if self.gaps and self.gaps[-1].end == start else start
                self.gaps.append(Gap(since, end, GapCause.DAMAGED))
            else:
                yield av.VideoFrame.from_ndarray(picture, format="rgb24")

    def timeline(self) -> Timeline:
        return Timeline(np.round(self.starts, 6), float(self._times[len(self.starts)].round(6)), tuple(self.gaps))

    def skip_to_end(self) -> float:
        for last in self._files[1:][-1:]:
            _load(last)
        return float(self._times[-1])


def _load(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip these to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.asarray(upright.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableVideo(path, f"it is damaged, cut short or not an image ({error})") from error


def numbered_frames(media: Media) -> dict[int, Path]:
    """A folder's pictures in order, by the last number in each name. They are every frame, or every nth."""
    numbered = []
    for path in media.files():
        digits = re.findall(r"\d+", path.stem)
        if not digits:
            raise UnreadableVideo(media.path, f"{path.name} has no frame number")
        numbered.append((int(digits[-1]), path))
    numbered.sort()
    step = min((following - number for (number, _), (following, _) in pairwise(numbered)), default=1)
    for (number, path), (following, next_path) in pairwise(numbered):
        # One picture a second of 29.97 is sometimes 29 frames after the last, and sometimes 30.
        if not 0 < following - number <= step + (step > 1):
            raise UnreadableVideo(media.path, f"its frames are not evenly spaced: {next_path.name} follows {path.name}")
    return dict(numbered)


def frame_step(numbers: Sequence[int]) -> int:
    """1 if a folder holds every frame, or n if it holds every nth."""
    return round((numbers[-1] - numbers[0]) / (len(numbers) - 1)) if len(numbers) > 1 else 1


def first_frame_number(numbers: Sequence[int]) -> int:
    """The number of the frame at 0 s. Every nth frame keeps its number in the whole video, from 0 or from 1."""
    step = frame_step(numbers)
    return numbers[0] if step == 1 else int(numbers[0] % step == 1)


# JOINED: Users' video files, read in order with PyAV.

# Playlists are left out on purpose: they would open whatever other files they name.
CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,gif,yuv4mpegpipe,dhav,ivf,nut,rm,wtv,"
    "h264,hevc,m4v,mpegvideo,mjpeg,jpeg_pipe,obu"
)
# How far a Matroska file's packets may end before the length in its header, in seconds.
HEADER_SLACK = 1.0
TRANSPORT_PACKET_SIZES = (188, 192, 204)


class VideoSource:
    """One pass over a video, which learns its timeline on the way: headers lie about rates and lengths."""

    def __init__(self, media: Media, container: InputContainer) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise UnreadableVideo(media.path, "it has no video stream")
        if stream.cctx is None:
            raise UnreadableVideo(media.path, "FFmpeg has no decoder for its codec")
        self._media, self._container, self._stream = media, container, stream
        self._tick = float(stream.time_base or 0)
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        # The player's clock starts with the earliest stream, which may be the sound.
        origin = (container.start_time or 0) / av.time_base
        self._first_start = max(0.0, (stream.start_time or 0) * self._tick - origin)
        self._clock = TimelineBuilder(container.format.name, origin, self._first_start)
        self.starts, self.gaps = self._clock.starts, self._clock.gaps  # both grow as frames are read
        entries = stream.index_entries
        self._is_cut_short = bool(len(entries)) and entries[len(entries) - 1].pos >= media.path.stat().st_size

    def frames(self) -> Iterator[av.VideoFrame]:
        """Every sound frame that a player shows, in its order. The latest one's time is the last of `starts`."""
        decoder = Decoder(self._stream.cctx, self._media.max_pixels)
        packets = self._packets()
        if self._container.format.name == "mpegts":
            packets = _with_losses_placed(packets, self._media.path.stat().st_size)
        # A recording may begin between keyframes; nothing before the first one can be shown.
        decoded = decoder.frames(dropwhile(lambda packet: not packet.is_keyframe, packets))
        coming: deque[Decoded] = deque()

        def later_stamps() -> list[float]:
            coming.extend(islice(decoded, NEIGHBOURS - len(coming)))
            return [stamp for frame, _ in coming if (stamp := self._stamp(frame)) is not None]

        while one := coming.popleft() if coming else next(decoded, None):
            self._clock.add(self._stamp(one.frame), self._length(one.frame.duration), one.lost, later_stamps)
            yield one.frame
        if not self.starts and (decoder.lost_at_end or self._is_cut_short):
            raise UnreadableVideo(self._media.path, "it is damaged or cut short, and has no sound frame")
        self._clock.finish(decoder.lost_at_end, self._length(None), self._stated_end() if self._is_cut_short else None)

    def timeline(self) -> Timeline:
        """The timeline of the frames read so far."""
        return self._clock.timeline()

    def skip_to_end(self) -> float | None:
        """After the first frame: the duration, to within a few frames, from the last packets alone.

        None if only decoding can tell, because the file states no length or is cut short.
        """
        if self._container.duration is None or self._clock.shift is None:
            return None
        self._container.seek((self._container.start_time or 0) + self._container.duration)
        ends = [
            (packet.pts or packet.dts or 0) * self._tick + self._clock.shift + self._length(packet.duration)
            for packet in self._packets()
            if not packet.is_discard
        ]
        return None if self._is_cut_short else round(max([self._clock.end, *ends]), 6)

    def skim(self) -> float:
        """After the first frame: roughly how many more seconds have pictures, from the packets and with no decoding."""
        stamps = [self.starts[-1] - (self._clock.shift or 0)]
        for packet in self._packets():
            stamps.append(stamps[-1] + self._length(packet.duration) if packet.dts is None else packet.dts * self._tick)
        return self._clock.seconds_shown(stamps)

    def _packets(self) -> Iterator[av.Packet]:
        """The video's packets. Each container shows in its own way that a file was cut short."""
        kind, reached, is_partial = self._container.format.name, 0.0, False
        try:
            for packet in self._container.demux():
                if packet.pts is not None:
                    reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.size:
                    is_partial = packet.is_corrupt and kind != "mpegts"
                    if packet.stream_index == self._stream.index:
                        yield packet
        except av.InvalidDataError:
            is_partial = True
        ends_early = "matroska" in kind and reached + HEADER_SLACK < (self._container.duration or 0) / av.time_base
        self._is_cut_short |= is_partial or ends_early

    def _stated_end(self) -> float:
        ticks = self._stream.frames if self._container.format.name == "avi" else self._stream.duration
        return self._first_start + ticks * self._tick if ticks else (self._container.duration or 0) / av.time_base

    def _stamp(self, frame: av.VideoFrame) -> float | None:
        return None if frame.best_effort_timestamp is None else frame.best_effort_timestamp * self._tick

    def _length(self, ticks: int | None) -> float:
        return ticks * self._tick if ticks else 1 / float(self._stream.guessed_rate or 25)


def _with_losses_placed(packets: Iterator[av.Packet], file_size: int) -> Iterator[av.Packet]:
    """Move a transport stream's mark of lost data to the packet that lost it: FFmpeg's parser puts it one early.

    Whole recordings that are joined end to end get the mark too, just before a keyframe. There the decoder judges.
    A file that ends inside a transport packet has lost the end of its last frame, which gets no mark.
    """
    follows_mark = False
    for packet, following in pairwise(chain(packets, [None])):
        assert packet is not None
        if following is None:
            packet.is_corrupt = follows_mark or all(file_size % size for size in TRANSPORT_PACKET_SIZES)
        else:
            follows_mark, packet.is_corrupt = packet.is_corrupt, follows_mark and not following.is_keyframe
        yield packet


Source = VideoSource | ImageSource


@contextmanager
def open_source(media: Media) -> Iterator[tuple[Source, av.VideoFrame, Iterator[av.VideoFrame]]]:
    """The source, its first sound frame, and those after it. A file that has none raises `UnreadableVideo`."""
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
            yield _started(VideoSource(media, container), path)
    except av.FFmpegError as error:
        if error.filename not in (None, "<none>", str(path.absolute())) and isinstance(error, OSError):
            raise  # about a file that the caller is writing, such as a full disk
        raise UnreadableVideo(path, f"it is damaged, cut short or not a video ({error.strerror})") from error


class DisplayedFrame(NamedTuple):
    number: int
    # The first frame also stands for all time before it, the last for all time after, and others for half of a gap.
    since: float
    until: float
    frame: av.VideoFrame


def displayed_frames(media: Media, source: Source, frames: Iterator[av.VideoFrame]) -> Iterator[DisplayedFrame]:
    """Of all the source's `frames`, those that are shown from `media.start` to `media.end`."""
    start, end, since = media.start or 0, math.inf if media.end is None else media.end, -math.inf
    numbered = ((len(source.starts) - 1, frame) for frame in frames)
    for (number, frame), (_, following) in pairwise(chain(numbered, [(0, None)])):
        assert frame is not None
        until = math.inf if following is None else round(source.starts[-1], 6)
        if source.gaps and source.gaps[-1].end == until:
            until = source.gaps[-1].middle
        if following is None or until > end + TIME_TOLERANCE:
            yield DisplayedFrame(number, since, math.inf, frame)
            return
        if until > start + TIME_TOLERANCE:
            yield DisplayedFrame(number, since, until, frame)
            since = until


def _started(source: Source, path: Path) -> tuple[Source, av.VideoFrame, Iterator[av.VideoFrame]]:
    frames = source.frames()
    first = next(frames, None)
    if first is None:
        raise UnreadableVideo(path, "it has no frames")
    return source, first, frames
