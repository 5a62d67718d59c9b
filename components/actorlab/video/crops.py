"""Cutting rectangles out of a run of frames."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from actorlab.video.reader import Video

WHOLE = np.array([0.0, 0.0, 1.0, 1.0])
BILINEAR = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


class Cut(NamedTuple):
    """The arguments of `cut_into`: crops to fill from one clip, in this process or by a loader."""

    crops: list[np.ndarray]
    video: Video
    seconds: np.ndarray
    boxes: np.ndarray
    flip: bool

    @property
    def size(self) -> tuple[int, int]:
        return self.crops[0].shape[2], self.crops[0].shape[1]


type Cutter = Callable[[Sequence[Cut]], None]


def cut_here(cuts: Sequence[Cut]) -> None:
    for one in cuts:
        cut_into(*one)


def expand(boxes: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Scale each (x1, y1, x2, y2) box about its centre. `factors` broadcasts to (boxes, width and height)."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    reach = (boxes[:, 2:] - boxes[:, :2]) / 2 * factors
    return np.hstack([centres - reach, centres + reach])


def mirrored(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0)


def scaled_size(width: int, height: int, short_side: float, max_long_side: float) -> np.ndarray:
    """The width and height that keep the picture's shape."""
    sides = np.array([width, height])
    return sides * min(short_side / sides.min(), max_long_side / sides.max())


def even(size: np.ndarray) -> tuple[int, int]:
    width, height = (2 * max(1, round(side / 2)) for side in size.tolist())
    return width, height


def to_pixels(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Fractional boxes as rectangles inside the picture, widened to even pixels so that chroma lines up."""
    half_size = np.array([width, height]) / 2
    limit = np.ceil(half_size)
    corners = np.round(boxes * np.tile(half_size, 2), 6)  # so that float error cannot add two pixels
    start = np.clip(np.floor(corners[:, :2]), 0, limit - 1)
    end = np.clip(np.ceil(corners[:, 2:]), start + 1, limit)
    return 2 * np.hstack([start, end]).astype(int)


def cut(video: Video, seconds: np.ndarray, boxes: np.ndarray, size: tuple[int, int], flip: bool) -> np.ndarray:
    """Crop each box from the frames shown at `seconds`, as uint8 RGB of (boxes, frames, height, width, 3).

    `size` is the crops' width and height, both even.
    """
    crops = np.empty((len(boxes), len(seconds), size[1], size[0], 3), np.uint8)
    cut_into(list(crops), video, seconds, boxes, flip)
    return crops


def cut_into(crops: list[np.ndarray], video: Video, seconds: np.ndarray, boxes: np.ndarray, flip: bool) -> None:
    """Fill each box's (frames, height, width, 3), which may be its place in a batch.

    Frames are decoded once for all boxes. Turning whole frames into RGB would cost as much as
    decoding them, so the planes are cropped and resized first.
    """
    frames, height, width, _ = crops[0].shape
    rectangles = to_pixels(boxes, video.width, video.height)
    luma, chroma = (_samplings(rectangles // step, width // step, height // step, flip) for step in (1, 2))
    # The crops of a box are stacked into one tall I420 picture, to be converted in one call.
    stacked = np.empty((len(crops), 6, frames * height * width // 4), np.uint8)
    resized = [
        part.reshape(len(crops), frames, height // step, width // step, copy=False)
        for part, step in zip(np.split(stacked, [4, 5], axis=1), (1, 2, 2), strict=True)
    ]
    for i, planes in video.planes(seconds):
        for plane, samplings, targets in zip(planes, (luma, chroma, chroma), resized, strict=True):
            for (window, matrix), target in zip(samplings, targets[:, i], strict=True):
                cv2.warpAffine(plane[window], matrix, target.shape[::-1], target, BILINEAR, cv2.BORDER_REPLICATE)
    for picture, crop in zip(stacked, crops, strict=True):
        cv2.cvtColor(picture.reshape(-1, width), cv2.COLOR_YUV2RGB_I420, dst=crop.reshape(-1, width, 3, copy=False))


def _samplings(rectangles: np.ndarray, width: int, height: int, flip: bool) -> list[tuple[Any, np.ndarray]]:
    """Each one's window, and where in it a crop's pixels lie: as `cv2.resize` has them, in half of its time."""
    samplings = []
    for x1, y1, x2, y2 in rectangles.tolist():
        across, down = (x2 - x1) / width, (y2 - y1) / height
        columns = [-across, 0, x2 - x1 - (across + 1) / 2] if flip else [across, 0, (across - 1) / 2]
        samplings.append((np.s_[y1:y2, x1:x2], np.array([columns, [0, down, (down - 1) / 2]])))
    return samplings
