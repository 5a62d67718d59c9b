"""The detector's preprocessing: resizing at test time, and resizing, cropping and flipping in training."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field, PositiveInt

from actorlab.core.section import Section
from actorlab.data.geometry import ioa
from actorlab.video.clips import (
    FULL_FRAME,
    CropRequest,
    crop_clip,
    flip_boxes,
    round_to_even,
    scaled_size,
    to_pixel_boxes,
)
from actorlab.video.store import VideoReader

PADDING_VALUE = 114  # a grey close to the mean colour, so close to 0 once normalised
PERSON_WINDOW_PROBABILITY = 0.75  # the other windows fall anywhere, so that background is learnt too


class PictureSettings(Section):
    """The size and the augmentation of the pictures that a detector sees."""

    short_sides: tuple[PositiveInt, ...] = Field(
        (640, 672, 704, 736, 768, 800),
        min_length=1,
        description="The short sides of training images. Each step draws one.",
    )
    test_short_side: int = Field(800, ge=16, description="The short side of images at test time.")
    max_long_side: int = Field(
        1400, ge=16, description="The limit on the long side. An image that would exceed it is scaled down further."
    )
    window: int | None = Field(
        None,
        ge=32,
        description="Train on square crops with this side, cut from the resized image. `null` trains on whole images.",
    )
    flip: bool = Field(True, description="Flip half of the training images horizontally.")

    def read(self, video: VideoReader, seconds: np.ndarray) -> np.ndarray:
        """Return the frames at these times at the test size, as uint8 RGB of (len(seconds), height, width, 3)."""
        size = scaled_size(video.width, video.height, self.test_short_side, self.max_long_side)
        return crop_clip(video, seconds, FULL_FRAME[None], round_to_even(size), flip=False)[0]

    def training_size(self, video: VideoReader, short_side: int) -> tuple[int, int]:
        """Return the width and height of a training picture from this video."""
        size = scaled_size(video.width, video.height, short_side, self.max_long_side)
        return round_to_even(np.minimum(size, self.window or np.inf))

    def augment(
        self,
        video: VideoReader,
        seconds: float,
        people: np.ndarray,
        ignored: np.ndarray,
        short_side: int,
        rng: np.random.Generator,
    ) -> tuple[CropRequest, np.ndarray, np.ndarray]:
        """Plan one randomly cropped and flipped training picture, without decoding it.

        `people` and `ignored` are (boxes, 4) in fractions of the frame. Returns the crop request, and both sets of
        boxes in the pixels of the crop.
        """
        width, height = self.training_size(video, short_side)
        flip, window = self.flip and rng.random() < 0.5, FULL_FRAME
        if self.window:
            whole = scaled_size(video.width, video.height, short_side, self.max_long_side)
            window = _random_window(np.minimum(1, self.window / whole), people, rng)
            # A person who is mostly outside the window becomes an ignore region.
            cut_off = ioa(people.clip(0, 1), window) < 0.5
            people, ignored = people[~cut_off], np.vstack([ignored, people[cut_off]])
        picture = CropRequest(
            [np.empty((1, height, width, 3), np.uint8)], video, np.array([seconds]), window[None], flip
        )
        shown = to_pixel_boxes(window[None], video.width, video.height) / np.tile([video.width, video.height], 2)

        def in_pixels(boxes: np.ndarray) -> np.ndarray:
            boxes = (boxes - np.tile(shown[:, :2], 2)) / np.tile(shown[:, 2:] - shown[:, :2], 2)
            boxes = flip_boxes(boxes) if flip else boxes
            return (boxes * (width, height, width, height)).astype(np.float32)

        return picture, in_pixels(people), in_pixels(ignored)


def pad_pictures(pictures: Sequence[np.ndarray], width: int, height: int) -> np.ndarray:
    """Stack pictures as uint8 (pictures, height, width, 3), padding each on the right and at the bottom."""
    batch = np.full((len(pictures), height, width, 3), PADDING_VALUE, np.uint8)
    for slot, picture in zip(batch, pictures, strict=True):
        slot[: picture.shape[0], : picture.shape[1]] = picture
    return batch


def _random_window(extent: np.ndarray, people: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    centre = rng.random(2)
    if len(people) and rng.random() < PERSON_WINDOW_PROBABILITY:
        centre = rng.choice(people).reshape(2, 2).mean(axis=0)
    corner = (centre - extent * rng.uniform(0.15, 0.85, 2)).clip(0, 1 - extent)
    return np.concatenate([corner, corner + extent])
