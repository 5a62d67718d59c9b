"""Decoding of a video stream that may be damaged, which yields only the intact frames."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import av
from av.video.frame import PictureType

from actorlab.video.media import FrameTooLarge

# These decoders ignore errors unless they are told to stop at them. The others mark the frames that they repair,
# and would also stop at the malformed metadata that some cameras put in intact video.
STRICT_CODECS = ("hevc", "mjpeg")
LOGGED_DAMAGE = "CABAC_MAX_BIN"  # the one error in a picture that the HEVC decoder logs and then ignores
MAX_REORDERED_FRAMES = 16  # frames, in H.264 and HEVC


class Decoder:
    """Decodes packets, and drops every frame that damage may have affected.

    Frames are predicted from earlier ones, so damage to one packet spoils every frame until the codec's next keyframe.
    """

    def __init__(self, codec: av.VideoCodecContext, max_pixels: float | None = None) -> None:
        codec.copy_opaque = True  # so that each frame says which packet it came from
        if codec.name in STRICT_CODECS:
            codec.options = {"err_detect": "crccheck+explode"}
        self._codec, self._max_pixels = codec, max_pixels
        self._error_log = _error_log_of(codec) if codec.name == "hevc" else lambda: nullcontext([])
        self._pending: dict[int, _PacketState] = {}  # the packets that have not yet given an intact frame
        self._held: deque[tuple[_PacketState, av.VideoFrame]] = deque()
        self._keyframe, self._needs_keyframe = 0, False

    @property
    def lost_at_end(self) -> int:
        """The number of damaged frames after the last intact one. It is valid once `frames` is exhausted."""
        return sum(state.is_damaged for state in self._pending.values())

    def frames(self, packets: Iterable[av.Packet]) -> Iterator[DecodedFrame]:
        """Yield the intact frames in display order. The first packet must be a keyframe."""
        for number, packet in enumerate(packets):
            if packet.is_keyframe:
                if self._needs_keyframe:
                    self._drain()
                self._keyframe, self._needs_keyframe = number, False
            state = _PacketState(number, self._keyframe, packet.pts, is_damaged=self._needs_keyframe)
            if not packet.is_discard:  # a frame that a trim has hidden is decoded, but does not come out
                self._pending[number] = state
            if packet.is_corrupt:
                self._mark_damaged(state)
            if not self._needs_keyframe:
                packet.opaque = state
                try:
                    self._decode(packet)
                except av.FFmpegError:
                    self._mark_damaged(state)
            yield from self._release(MAX_REORDERED_FRAMES)
        self._drain()
        yield from self._release(0)

    def _decode(self, packet: av.Packet | None) -> None:
        with self._error_log() as errors:
            frames = self._codec.decode(packet)
        if packet is not None and any(LOGGED_DAMAGE in message for _, _, message in errors):
            self._mark_damaged(cast(_PacketState, packet.opaque))
        self._check_size(self._codec.width * self._codec.height)  # a frame that is held back has been decoded too
        for frame in frames:
            self._check_size(frame.width * frame.height)
            state = cast(_PacketState, frame.opaque)
            if state.pts is None:
                state.pts = frame.best_effort_timestamp
            self._held.append((state, frame))
            if frame.is_corrupt:
                self._mark_damaged(state)

    def _check_size(self, pixels: int) -> None:
        if self._max_pixels is not None and pixels > self._max_pixels:
            raise FrameTooLarge(pixels)

    def _drain(self) -> None:
        """Take the frames that the decoder still holds, and reset it."""
        with suppress(av.FFmpegError):
            self._decode(None)
        self._codec.flush_buffers()

    def _mark_damaged(self, first: _PacketState) -> None:
        for state in self._pending.values():
            state.is_damaged |= state.keyframe == first.keyframe and state.number >= first.number
        self._needs_keyframe |= first.keyframe == self._keyframe

    def _release(self, max_held: int) -> Iterator[DecodedFrame]:
        """Yield the held frames that are known to be intact, holding back at most `max_held` undecided ones."""
        while self._held and (len(self._held) > max_held or not self._awaits_reference(*self._held[0])):
            state, frame = self._held.popleft()
            earlier = [
                other for other in self._pending.values() if other is not state and other.is_displayed_before(state)
            ]
            damaged = [other for other in earlier if other.is_damaged]
            # A keyframe ends the damage, unless it has no timestamp and damaged packets may come before it in time.
            is_placed = state.pts is not None or all(one.is_decoded or one.number < state.number for one in damaged)
            if state.is_damaged or (damaged and not (state.number == state.keyframe and is_placed)):
                state.is_decoded = state.is_damaged = True
                continue
            # Intact streams also have packets that give no frame, such as the second field of a picture.
            for done in (*earlier, state):
                self._pending.pop(done.number, None)
            yield DecodedFrame(frame, len(earlier) if damaged else 0)

    def _awaits_reference(self, state: _PacketState, frame: av.VideoFrame) -> bool:
        """Tell whether this is a B-frame whose reference has not left the decoder, and so may yet prove damaged."""
        if frame.pict_type != PictureType.B:
            return False
        held = {one.number for one, _ in self._held}
        return any(
            other.number < state.number and not (other.number in held or other.is_displayed_before(state))
            for other in self._pending.values()
        )


class DecodedFrame(NamedTuple):
    """An intact frame, and the number of damaged frames that were dropped just before it."""

    frame: av.VideoFrame
    lost: int  # the number of damaged frames between it and the previous intact frame


@dataclass
class _PacketState:
    """What is known of one packet while its frame is being decoded."""

    number: int  # in decoding order
    keyframe: int  # the number of the latest keyframe packet, which may be this one
    pts: int | None
    is_decoded: bool = False
    is_damaged: bool = False

    def is_displayed_before(self, other: _PacketState) -> bool:
        """Tell whether this packet's frame comes before `other`, which has just left the decoder."""
        if self.is_decoded or self.keyframe != other.keyframe:
            return self.is_decoded or self.keyframe < other.keyframe
        if self.pts is None or other.pts is None:  # AVI and raw streams do not say, so damage is assumed to be earlier
            return self.is_damaged
        return self.pts < other.pts


def _error_log_of(codec: av.VideoCodecContext) -> Callable[[], AbstractContextManager[list[tuple[int, str, str]]]]:
    """Return a factory of contexts that collect what this decoder logs.

    FFmpeg has one log, in which a message is identified only by its thread. The main thread's decoder may have threads
    of its own, and takes every unclaimed message. Any other decoder runs in its caller's thread alone.
    """
    if av.logging.get_level() is None:
        av.logging.set_level(av.logging.ERROR)
        logging.getLogger("libav").setLevel(logging.CRITICAL)  # as quiet as it was with no level
    av.logging.set_skip_repeated(False)
    if threading.current_thread() is threading.main_thread():
        return partial(av.logging.Capture, local=False)
    codec.thread_count = 1
    return av.logging.Capture
