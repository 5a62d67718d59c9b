"""Conversion of decoded frames to the one form that the rest of the package reads: upright SDR in BT.601 YUV."""

import math
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

UNTAGGED = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED
WHITE_NITS, PEAK_NITS = 203, 1000  # BT.2408's reference white, and the brightest highlight that is not clipped
KNEE = 0.85  # of white. Light below it is unchanged, and the rest is compressed to fit.
BLACK = 0.001  # of white, on the SDR display that BT.1886 is applied for

# From the signal, in register 0, to displayed light as a fraction of the peak (BT.2100).
# HLG's system gamma of 1.2 is applied to each channel, as a lookup table cannot see the others.
TO_LIGHT: dict[int, str] = {
    ColorTrc.SMPTE2084: (
        "st(1,pow(ld(0),1/78.84375));"
        f"{10_000 / PEAK_NITS}*pow(max(ld(1)-0.8359375,0)/(18.8515625-18.6875*ld(1)),1/0.1593017578125)"
    ),
    ColorTrc.ARIB_STD_B67: (
        "pow(if(lte(ld(0),0.5),ld(0)*ld(0)/3,(exp((ld(0)-0.55991073)/0.17883277)+0.28466892)/12),1.2)"
    ),
}
# From that light to an SDR signal: Reinhard's curve above the knee, and BT.1886's gamma.
TO_SDR = (
    f"st(0,ld(0)*{PEAK_NITS / WHITE_NITS});st(1,max(ld(0)-{KNEE},0)/{1 - KNEE});"
    f"st(2,min(ld(0),{KNEE})+{1 - KNEE}*ld(1)/(1+ld(1)));"
    f"(pow({BLACK}+{1 - BLACK}*ld(2),1/2.4)-{BLACK ** (1 / 2.4)})/{1 - BLACK ** (1 / 2.4)}"
)
# Linear RGB in BT.709's primaries, from that in others.
TO_BT709: dict[int, str] = {
    ColorPrimaries.BT2020: "1.6605:-0.5876:-0.0728:0:-0.1246:1.1329:-0.0083:0:-0.0182:-0.1006:1.1187:0",
    ColorPrimaries.SMPTE432: "1.2249:-0.2249:0:0:-0.0421:1.0421:0:0:-0.0196:-0.0786:1.0983:0",
    ColorPrimaries.BT709: "1:0:0:0:0:1:0:0:0:0:1:0",
}
HDR_FORMAT = "gbrp16le"


class FrameNormalizer:
    """Converts a video's frames to upright yuv420p with square pixels, all at the size of the first.

    It applies rotation and mirroring as a player does. Frames shrink to fit `max_short_side` and `max_side`, and never
    grow to reach them. `width` and `height` give the resulting size.
    """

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
        """Return the converted frame, in which an odd side has one pixel of padding."""
        rotated = (
            (plane.T if self._transpose else plane)[self._mirror] for plane in YuvPlanes.of(self._convert(frame))
        )
        return YuvPlanes(*rotated).to_frame()


class YuvPlanes(NamedTuple):
    """A frame as uint8 planes in limited-range BT.601 4:2:0.

    `y` is (height, width). `u` and `v` have half its height and width, rounded up.
    """

    y: np.ndarray
    u: np.ndarray
    v: np.ndarray

    @classmethod
    def of(cls, frame: av.VideoFrame) -> YuvPlanes:
        """Return views of a yuv420p frame's planes, without copying."""
        return cls(
            *(
                np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))
                for plane in frame.planes
            )
        )

    def to_frame(self) -> av.VideoFrame:
        """Copy the planes to a yuv420p frame. Encoders need even sides, so an odd side repeats its last pixel."""
        height, width = self.y.shape
        luma = np.pad(self.y, ((0, height % 2), (0, width % 2)), "edge") if height % 2 or width % 2 else self.y
        frame = av.VideoFrame(luma.shape[1], luma.shape[0], "yuv420p")
        for target, plane in zip(YuvPlanes.of(frame), (luma, self.u, self.v), strict=True):
            target[:] = plane
        return frame


class ColourConverter:
    """Converts frames to one size, in limited-range BT.601 4:2:0 with a standard dynamic range.

    It makes the choices that a file's tags leave to the player: the matrix of untagged HD, and the tone mapping of HDR.
    """

    def __init__(self, width: int, height: int) -> None:
        self._size, self._to_yuv, self._to_rgb = (width, height), VideoReformatter(), VideoReformatter()
        self._tone_mappers: dict[tuple[int, int], Graph] = {}

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Return the converted frame."""
        return self._to_yuv.reformat(
            source := self._tone_map(frame) if frame.color_trc in TO_LIGHT else frame,
            *self._size,
            "yuv420p",
            src_colorspace=_assumed_matrix(source),
            dst_colorspace=Colorspace.ITU601,
            src_color_range=source.color_range,
            dst_color_range=ColorRange.MPEG,
            interpolation="BICUBIC",
            threads=1,
        )

    def _tone_map(self, frame: av.VideoFrame) -> av.VideoFrame:
        rgb = self._to_rgb.reformat(
            frame,
            *self._size,
            HDR_FORMAT,
            src_colorspace=Colorspace.BT2020 if frame.colorspace == UNTAGGED else None,
            src_color_range=frame.color_range,
            dst_color_range=ColorRange.JPEG,
            interpolation="LANCZOS",
            threads=1,
        )
        if (tags := (frame.color_trc, frame.color_primaries)) not in self._tone_mappers:
            self._tone_mappers[tags] = _tone_mapper(rgb, *tags)
        self._tone_mappers[tags].vpush(rgb)
        return self._tone_mappers[tags].vpull()


def _assumed_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """Return BT.709 for untagged video above standard definition, by mpv's rule, or None to use the frame's tag."""
    is_hd = frame.width >= 1280 or frame.height > 576
    return Colorspace.ITU709 if is_hd and frame.colorspace == UNTAGGED and not frame.format.is_rgb else None


def _tone_mapper(template: av.VideoFrame, transfer: int, primaries: int) -> Graph:
    """Build a filter graph that maps HDR to SDR with lookup tables.

    PyAV's FFmpeg has no zscale filter, and its scale filter takes seconds to set up and dims white to a light grey.
    """
    graph = Graph()
    graph.threads = 1

    def lookup(curve: str) -> FilterContext:
        return graph.add("lutrgb", None, **dict.fromkeys("rgb", f"st(0,val/maxval);0.5+maxval*({curve})"))

    graph.link_nodes(
        graph.add_buffer(template, time_base=Fraction(1)),
        lookup(TO_LIGHT[transfer]),
        graph.add("colorchannelmixer", TO_BT709.get(primaries, TO_BT709[ColorPrimaries.BT2020])),
        lookup(TO_SDR),
        graph.add("buffersink"),
    ).configure()
    return graph
