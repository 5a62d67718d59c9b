"""Sequential reading of a source video: a file with PyAV, or a folder of images with Pillow."""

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

from actorlab.video.decoding import DecodedFrame, Decoder
from actorlab.video.media import Media, UnreadableVideo
from actorlab.video.timeline import NEIGHBOURS, TIME_TOLERANCE, Gap, GapCause, Timeline, TimelineBuilder

# Playlists are left out on purpose: they would open whatever other files they name.
CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,gif,yuv4mpegpipe,dhav,ivf,nut,rm,wtv,"
    "h264,hevc,m4v,mpegvideo,mjpeg,jpeg_pipe,obu"
)
# How far a Matroska file's packets may end before the length in its header, in seconds.
HEADER_SLACK = 1.0
TRANSPORT_PACKET_SIZES = (188, 192, 204)


@contextmanager
def open_source(media: Media) -> Iterator[tuple[Source, av.VideoFrame, Iterator[av.VideoFrame]]]:
    """Open a video, and yield its source, its first intact frame, and an iterator of all its intact frames.

    The iterator includes the first frame. A video that is missing, or has no intact frame, raises `UnreadableVideo`.
    """
    path = media.path
    if not path.exists():
        raise UnreadableVideo(path, "there is no such file")
    if media.is_still or path.is_dir():
        yield _start_reading(ImageSource(media), path)
        return
    try:
        with _open_container(path) as container:
            yield _start_reading(VideoSource(media, container), path)
    except av.FFmpegError as error:
        if error.filename not in (None, "<none>", str(path.absolute())) and isinstance(error, OSError):
            raise  # about a file that the caller is writing, such as a full disk
        raise UnreadableVideo(path, f"it is damaged, cut short or not a video ({error.strerror})") from error


def _open_container(path: Path) -> InputContainer:
    container = av.open(path.absolute(), options={"format_whitelist": CONTAINERS})
    # Made-up timestamps follow decoding order, which is wrong for B-frames in AVI.
    container.flags &= ~av.container.Flags.gen_pts.value
    return container


def _start_reading(source: Source, path: Path) -> tuple[Source, av.VideoFrame, Iterator[av.VideoFrame]]:
    frames = source.frames()
    first = next(frames, None)
    if first is None:
        raise UnreadableVideo(path, "it has no frames")
    return source, first, chain([first], frames)


class DisplayedFrame(NamedTuple):
    """A frame, its number in the source, and the span of time that it covers.

    The first frame also covers all earlier time, and the last all later time. The frames beside a gap split it.
    """

    number: int
    since: float
    until: float
    frame: av.VideoFrame


def displayed_frames(media: Media, source: Source, frames: Iterator[av.VideoFrame]) -> Iterator[DisplayedFrame]:
    """Yield those of the source's `frames` that are displayed from `media.start` to `media.end`."""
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


class VideoSource:
    """Reads a video file once, and builds its timeline on the way, because headers misstate rates and lengths."""

    def __init__(self, media: Media, container: InputContainer) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise UnreadableVideo(media.path, "it has no video stream")
        if stream.cctx is None:
            raise UnreadableVideo(media.path, "FFmpeg has no decoder for its codec")
        self._media, self._container, self._stream = media, container, stream
        self._tick = float(stream.time_base or 0)
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        # The player's clock starts with the earliest stream, which may be the audio.
        origin = (container.start_time or 0) / av.time_base
        self._first_start = max(0.0, (stream.start_time or 0) * self._tick - origin)
        self._builder = TimelineBuilder(container.format.name, origin, self._first_start)
        self.starts, self.gaps = self._builder.starts, self._builder.gaps  # both grow as frames are read
        entries = stream.index_entries
        self._is_cut_short = bool(len(entries)) and entries[len(entries) - 1].pos >= media.path.stat().st_size

    def frames(self) -> Iterator[av.VideoFrame]:
        """Yield every intact frame that a player shows, in order. The latest one's time is `starts[-1]`."""
        decoder = Decoder(self._stream.cctx, self._media.max_pixels)
        packets = self._packets()
        if self._container.format.name == "mpegts":
            packets = _mark_lost_data(packets, self._media.path.stat().st_size)
        # A recording may begin between keyframes; nothing before the first one can be shown.
        decoded = decoder.frames(dropwhile(lambda packet: not packet.is_keyframe, packets))
        lookahead: deque[DecodedFrame] = deque()

        def next_timestamps() -> list[float]:
            lookahead.extend(islice(decoded, NEIGHBOURS - len(lookahead)))
            return [timestamp for frame, _ in lookahead if (timestamp := self._timestamp(frame)) is not None]

        while one := lookahead.popleft() if lookahead else next(decoded, None):
            self._builder.add(self._timestamp(one.frame), self._length(one.frame.duration), one.lost, next_timestamps)
            yield one.frame
        if not self.starts and (decoder.lost_at_end or self._is_cut_short):
            raise UnreadableVideo(self._media.path, "it is damaged or cut short, and has no intact frame")
        self._builder.finish(
            decoder.lost_at_end, self._length(None), self._stated_end() if self._is_cut_short else None
        )

    def timeline(self) -> Timeline:
        """Return the timeline of the frames read so far."""
        return self._builder.timeline()

    def skip_to_end(self) -> float | None:
        """Return the duration, to within a few frames, from the last packets alone. Read the first frame beforehand.

        Return None if only decoding can tell, because the file states no length or is cut short.
        """
        if self._container.duration is None or self._builder.shift is None:
            return None
        self._container.seek((self._container.start_time or 0) + self._container.duration)
        ends = [
            (packet.pts or packet.dts or 0) * self._tick + self._builder.shift + self._length(packet.duration)
            for packet in self._packets()
            if not packet.is_discard
        ]
        return None if self._is_cut_short else round(max([self._builder.end, *ends]), 6)

    def estimate_seconds(self) -> float:
        """Estimate how many seconds have frames, without decoding.

        The file is opened again, because the decoder takes several packets before it gives its first frame.
        """
        timestamps: list[float] = []
        is_matroska = "matroska" in self._container.format.name  # which stores no times of decoding
        with _open_container(self._media.path) as container:
            for packet in VideoSource(self._media, container)._packets():
                tick = packet.pts if is_matroska else packet.dts
                expected = timestamps[-1] + self._length(packet.duration) if timestamps else 0
                timestamps.append(expected if tick is None else tick * self._tick)
        return self._builder.seconds_covered(sorted(timestamps) if is_matroska else timestamps)

    def _packets(self) -> Iterator[av.Packet]:
        """Yield the video's packets, and note if the file is cut short, which each container shows in its own way."""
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

    def _timestamp(self, frame: av.VideoFrame) -> float | None:
        return None if frame.best_effort_timestamp is None else frame.best_effort_timestamp * self._tick

    def _length(self, ticks: int | None) -> float:
        return ticks * self._tick if ticks else 1 / float(self._stream.guessed_rate or 25)


def _mark_lost_data(packets: Iterator[av.Packet], file_size: int) -> Iterator[av.Packet]:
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


class ImageSource:
    """Reads a folder of numbered frames, or a still image as a video of one second."""

    pixel_aspect = 1.0

    def __init__(self, media: Media) -> None:
        if not media.is_still and not media.fps:
            raise UnreadableVideo(
                media.path, "it is a folder of frames, which has no frame rate of its own. Import it with --fps"
            )
        files = {0: media.path} if media.is_still else numbered_frames(media)
        numbers, fps = list(files) or [0], 1.0 if media.is_still else media.fps or 1.0
        self._files = list(files.values())
        # When each image appears, and then when the last one ends.
        self._times = (np.array([*numbers, numbers[-1] + frame_step(numbers)]) - first_frame_number(numbers)) / fps
        self.starts: list[float] = []
        self.gaps: list[Gap] = []

    def frames(self) -> Iterator[av.VideoFrame]:
        """Yield the images that can be read. The others become gaps."""
        unreadable = 0
        for (start, end), path in zip(pairwise(self._times.round(6).tolist()), self._files, strict=False):
            self.starts.append(start)
            try:
                image = _load_image(path)
            except UnreadableVideo:
                if (unreadable := unreadable + 1) == len(self._files):
                    raise
                since = self.gaps.pop().start if self.gaps and self.gaps[-1].end == start else start
                self.gaps.append(Gap(since, end, GapCause.DAMAGED))
            else:
                yield av.VideoFrame.from_ndarray(image, format="rgb24")

    def timeline(self) -> Timeline:
        """Return the timeline of the frames read so far."""
        return Timeline(np.round(self.starts, 6), float(self._times[len(self.starts)].round(6)), tuple(self.gaps))

    def skip_to_end(self) -> float:
        """Return the duration, after checking that the last image can be read."""
        for last in self._files[1:][-1:]:
            _load_image(last)
        return float(self._times[-1])


def _load_image(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip these to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.asarray(upright.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableVideo(path, f"it is damaged, cut short or not an image ({error})") from error


def numbered_frames(media: Media) -> dict[int, Path]:
    """Map frame numbers to a folder's images, in order. An image's number is the last one in its name.

    The folder must hold every frame, or every nth frame.
    """
    numbered = []
    for path in media.files():
        digits = re.findall(r"\d+", path.stem)
        if not digits:
            raise UnreadableVideo(media.path, f"{path.name} has no frame number")
        numbered.append((int(digits[-1]), path))
    numbered.sort()
    step = min((following - number for (number, _), (following, _) in pairwise(numbered)), default=1)
    for (number, path), (following, next_path) in pairwise(numbered):
        # One image a second of 29.97 is sometimes 29 frames after the last, and sometimes 30.
        if not 0 < following - number <= step + (step > 1):
            raise UnreadableVideo(media.path, f"its frames are not evenly spaced: {next_path.name} follows {path.name}")
    return dict(numbered)


def frame_step(numbers: Sequence[int]) -> int:
    """Return 1 if these sorted numbers are of every frame, or n if they are of every nth."""
    return round((numbers[-1] - numbers[0]) / (len(numbers) - 1)) if len(numbers) > 1 else 1


def first_frame_number(numbers: Sequence[int]) -> int:
    """Return the number of the frame at 0 s.

    A folder of every nth frame is taken to keep the numbering of the whole video, which starts from 0 or from 1.
    """
    step = frame_step(numbers)
    return numbers[0] if step == 1 else int(numbers[0] % step == 1)


type Source = VideoSource | ImageSource
