"""The one preprocessing path for training, evaluation and prediction: from a keyframe to the crops of its clip.

`ClipSettings` chooses the frames and the views, `CropParams` plans one view's rectangles as numbers, and
`crop_clip_into` cuts the pixels. Boxes are (x1, y1, x2, y2), as fractions of the frame unless stated otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import cv2
import numpy as np
from pydantic import BeforeValidator, Field

from actorlab.core.section import Section, as_sequence
from actorlab.video.store import VideoReader

MAX_ASPECT_RATIO = 2.5  # limits the long side of a whole frame, as a multiple of the short side

FULL_FRAME = np.array([0.0, 0.0, 1.0, 1.0])
BILINEAR = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


Sizes = Annotated[
    tuple[Annotated[int, Field(ge=8, multiple_of=2)], ...], BeforeValidator(as_sequence), Field(min_length=1)
]


class ClipSettings(Section):
    """How a clip is sampled around a keyframe, cropped and augmented."""

    frames: int = Field(16, ge=1, description="The number of frames in a clip. The keyframe is at index `frames // 2`.")
    stride: int = Field(
        4, ge=0, description="The distance between a clip's frames, counted in frames at `fps`. 0 repeats the keyframe."
    )
    fps: float = Field(
        30, gt=0, description="The frame rate at which `stride` is counted, whatever each video's own rate is."
    )
    size: Sizes = Field(
        (224,), description="The side of a crop, or the short side of a whole frame. Each training step draws one."
    )
    test_size: Sizes | None = Field(
        None, description="The sizes used at test time, whose scores are averaged. `null` uses the largest `size`."
    )
    expand: float = Field(
        1.5,
        ge=1,
        description="Boxes are enlarged by up to this factor in training, and by exactly this factor at test time.",
    )
    jitter: float = Field(
        0, ge=0, lt=0.5, description="Training moves each edge of a box by up to this fraction of the box's size."
    )
    test_growth: tuple[float, float] = Field(
        (1, 1), description="Further factors on a box's width and height at test time."
    )
    scene_zoom: float = Field(1.43, ge=1, description="Training zooms into the scene by up to this factor.")
    flip: bool = Field(True, description="Flip half of the training clips horizontally.")
    test_flip: bool = Field(
        False, description="At test time, average each clip's scores with those of its horizontal flip."
    )
    flip_swaps: tuple[tuple[str, str], ...] = Field(
        (), description="Pairs of classes that a horizontal flip exchanges."
    )

    def times(self, keyframe: float, own_slow_frames: int = 0) -> np.ndarray:
        """Return the times, in seconds, of the frames of the clip around `keyframe`.

        AlphAction's slow pathway has a frame of its own in the middle of each group of `own_slow_frames` frames. Their
        times come last.
        """
        steps = np.arange(self.frames) - self.frames // 2
        slow = steps.reshape(-1, own_slow_frames).mean(axis=1) if own_slow_frames else steps[:0]
        return keyframe + np.append(steps, slow) * self.stride / self.fps

    def test_views(self) -> list[ViewSpec]:
        """List the views whose scores are averaged after training."""
        flips = (False, True) if self.test_flip else (False,)
        return [ViewSpec(size, flip) for size in self.test_size or [max(self.size)] for flip in flips]


class ViewSpec(NamedTuple):
    """One view of a clip: its size, and whether it is mirrored.

    `seed` determines the rest of the augmentation, and None means no augmentation.
    """

    size: int
    flip: bool = False
    seed: tuple[int, ...] | None = None


@dataclass(frozen=True)
class CropParams:
    """The rectangles to crop for one view of one keyframe. The people and the scene share the view's flip."""

    view: ViewSpec
    people: np.ndarray  # (people, 4): expanded boxes, as fractions of the frame
    scene_zoom: float = 1.0
    scene_shift: tuple[float, float] = (0.5, 0.5)

    @classmethod
    def for_view(cls, settings: ClipSettings, view: ViewSpec, people: np.ndarray) -> CropParams:
        """Plan a view's crops from the (people, 4) boxes, with random augmentation if the view has a seed."""
        if view.seed is None:
            return cls(view, expand_boxes(people, settings.expand * np.array(settings.test_growth)))
        rng = np.random.default_rng(view.seed)
        jitter = rng.uniform(-settings.jitter, settings.jitter, people.shape) * np.tile(
            people[:, 2:] - people[:, :2], 2
        )
        expanded = expand_boxes(people + jitter, rng.uniform(1, settings.expand, (len(people), 1)))
        return cls(view, expanded, rng.uniform(1, settings.scene_zoom), (rng.random(), rng.random()))

    def scene_box(self, width: int, height: int) -> np.ndarray:
        """Return the scene's box, which is square in pixels. With no zoom or shift it is the largest central one."""
        extent = min(width, height) / self.scene_zoom / np.array([width, height])
        corner = (1 - extent) * self.scene_shift
        return np.concatenate([corner, corner + extent])

    def crop_request(self, into: list[np.ndarray], video: VideoReader, times: np.ndarray) -> CropRequest:
        """Request a crop of each person and then, if `into` has one more array, of the scene."""
        boxes = np.vstack([self.people, self.scene_box(video.width, video.height)])
        return CropRequest(into, video, times, boxes[: len(into)], self.view.flip)

    def frame_size(self, video: VideoReader) -> tuple[int, int]:
        """Return the width and height to which whole frames are resized in this view."""
        return round_to_even(scaled_size(video.width, video.height, self.view.size, MAX_ASPECT_RATIO * self.view.size))

    def people_in_frame(self, video: VideoReader) -> np.ndarray:
        """Return the (people, 4) boxes in the pixels of the resized, and perhaps mirrored, whole frames."""
        boxes = flip_boxes(self.people) if self.view.flip else self.people
        return boxes.clip(0, 1) * np.tile(self.frame_size(video), 2)


class CropRequest(NamedTuple):
    """The crops to fill from one clip. Its fields are the arguments of `crop_clip_into`."""

    crops: list[np.ndarray]
    video: VideoReader
    seconds: np.ndarray
    boxes: np.ndarray
    flip: bool

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of each crop."""
        return self.crops[0].shape[2], self.crops[0].shape[1]


# Fills the requests' arrays, in this process or in loader processes.
type Cropper = Callable[[Sequence[CropRequest]], None]


def crop_in_process(requests: Sequence[CropRequest]) -> None:
    """Fill the requests in this process. This is the `Cropper` that uses no loaders."""
    for request in requests:
        crop_clip_into(*request)


def crop_clip(
    video: VideoReader, seconds: np.ndarray, boxes: np.ndarray, size: tuple[int, int], flip: bool
) -> np.ndarray:
    """Crop each box from the frames at `seconds`, as uint8 RGB of shape (boxes, frames, height, width, 3).

    `size` is the crops' width and height, both even.
    """
    crops = np.empty((len(boxes), len(seconds), size[1], size[0], 3), np.uint8)
    crop_clip_into(list(crops), video, seconds, boxes, flip)
    return crops


def crop_clip_into(
    crops: list[np.ndarray], video: VideoReader, seconds: np.ndarray, boxes: np.ndarray, flip: bool
) -> None:
    """Fill one uint8 RGB array of shape (frames, height, width, 3) for each box. The arrays may be views of a batch.

    Frames are decoded once for all boxes. Converting whole frames to RGB would cost as much as decoding them, so the
    YUV planes are cropped and resized first.
    """
    frames, height, width, _ = crops[0].shape
    rectangles = to_pixel_boxes(boxes, video.width, video.height)
    luma, chroma = (_affine_samplings(rectangles // step, width // step, height // step, flip) for step in (1, 2))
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
    for stack, crop in zip(stacked, crops, strict=True):
        cv2.cvtColor(stack.reshape(-1, width), cv2.COLOR_YUV2RGB_I420, dst=crop.reshape(-1, width, 3, copy=False))


def _affine_samplings(rectangles: np.ndarray, width: int, height: int, flip: bool) -> list[tuple[Any, np.ndarray]]:
    """Return each rectangle's window in a plane, and the matrix that maps a crop's pixels into that window.

    With these, `cv2.warpAffine` samples the same points as `cv2.resize`, in half of its time.
    """
    samplings = []
    for x1, y1, x2, y2 in rectangles.tolist():
        across, down = (x2 - x1) / width, (y2 - y1) / height
        columns = [-across, 0, x2 - x1 - (across + 1) / 2] if flip else [across, 0, (across - 1) / 2]
        samplings.append((np.s_[y1:y2, x1:x2], np.array([columns, [0, down, (down - 1) / 2]])))
    return samplings


def expand_boxes(boxes: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Scale (boxes, 4) about their centres. `factors` broadcasts to (boxes, 2), for width and height."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_sizes = (boxes[:, 2:] - boxes[:, :2]) / 2 * factors
    return np.hstack([centres - half_sizes, centres + half_sizes])


def flip_boxes(boxes: np.ndarray) -> np.ndarray:
    """Mirror (boxes, 4) from left to right."""
    return boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0)


def scaled_size(width: int, height: int, short_side: float, max_long_side: float) -> np.ndarray:
    """Return the width and height with this short side and the same aspect ratio, within `max_long_side`."""
    sides = np.array([width, height])
    return sides * min(short_side / sides.min(), max_long_side / sides.max())


def round_to_even(size: np.ndarray) -> tuple[int, int]:
    """Round a width and height to even numbers, of at least 2."""
    width, height = (2 * max(1, round(side / 2)) for side in size.tolist())
    return width, height


def to_pixel_boxes(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Convert (boxes, 4) to pixel rectangles inside the frame, widened to even pixels so that chroma lines up."""
    half_size = np.array([width, height]) / 2
    limit = np.ceil(half_size)
    corners = np.round(boxes * np.tile(half_size, 2), 6)  # so that float error cannot add two pixels
    start = np.clip(np.floor(corners[:, :2]), 0, limit - 1)
    end = np.clip(np.ceil(corners[:, 2:]), start + 1, limit)
    return 2 * np.hstack([start, end]).astype(int)
