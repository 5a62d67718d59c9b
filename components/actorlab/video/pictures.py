"""Decoded frames as upright YUV planes, in the one colour system that the store uses."""

import math
from typing import NamedTuple

import av
import numpy as np

from actorlab.video.colours import ColourConverter


class Planes(NamedTuple):
    """Limited-range BT.601 in 4:2:0: `u` and `v` have half the height and width of `y`, rounded up."""

    y: np.ndarray
    u: np.ndarray
    v: np.ndarray

    @classmethod
    def of(cls, frame: av.VideoFrame) -> Planes:
        """Views of a yuv420p frame, without a copy."""
        return cls(
            *(
                np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))
                for plane in frame.planes
            )
        )

    def to_frame(self) -> av.VideoFrame:
        """A yuv420p frame. Encoders need even sides, so an odd side repeats its last pixel."""
        height, width = self.y.shape
        luma = np.pad(self.y, ((0, height % 2), (0, width % 2)), "edge") if height % 2 or width % 2 else self.y
        frame = av.VideoFrame(luma.shape[1], luma.shape[0], "yuv420p")
        for target, plane in zip(Planes.of(frame), (luma, self.u, self.v), strict=True):
            target[:] = plane
        return frame


class Upright:
    """Turns a video's frames as a player does, with square pixels, all at the size of the first."""

    def __init__(
        self, first: av.VideoFrame, pixel_aspect: float, max_short_side: int | None, max_side: float = math.inf
    ) -> None:
        width, height = first.width * pixel_aspect, first.height
        shrink = min(1.0, (max_short_side or math.inf) / min(width, height), max_side / max(width, height))
        self._coded_size = round(width * shrink), round(height * shrink)
        self._convert = ColourConverter(*self._coded_size)

        # The display matrix sends (x, y) to (a x + c y, b x + d y).
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
        self._transpose = abs(b) > abs(a)
        across, down = (c, b) if self._transpose else (a, d)
        self._mirror = np.s_[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        self.width, self.height = self._coded_size[:: -1 if self._transpose else 1]

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        turned = ((plane.T if self._transpose else plane)[self._mirror] for plane in Planes.of(self._convert(frame)))
        return Planes(*turned).to_frame()
