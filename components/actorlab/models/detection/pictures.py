"""Keyframes as the detector sees them, in training and after it."""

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

GREY = 114  # close to the mean colour, so close to 0 once normalised
WINDOWS_ON_PEOPLE = 0.75  # the others fall anywhere, so that empty ground is learnt too


class PictureSettings(Section):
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
        """Whole pictures at the test size: uint8 RGB of (len(seconds), height, width, 3)."""
        size = scaled_size(video.width, video.height, self.test_short_side, self.max_long_side)
        return crop_clip(video, seconds, FULL_FRAME[None], round_to_even(size), flip=False)[0]

    def training_size(self, video: VideoReader, short_side: int) -> tuple[int, int]:
        """The width and height of a training picture."""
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
        """The cut of a training picture, with its people and its ignore regions in its own pixels."""
        width, height = self.training_size(video, short_side)
        flip, window = self.flip and rng.random() < 0.5, FULL_FRAME
        if self.window:
            whole = scaled_size(video.width, video.height, short_side, self.max_long_side)
            window = _window(np.minimum(1, self.window / whole), people, rng)
            # Someone who is mostly cut off is neither a person to find nor background.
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


def padded(pictures: Sequence[np.ndarray], width: int, height: int) -> np.ndarray:
    """One array, with each picture in the top left corner of its place."""
    batch = np.full((len(pictures), height, width, 3), GREY, np.uint8)
    for place, picture in zip(batch, pictures, strict=True):
        place[: picture.shape[0], : picture.shape[1]] = picture
    return batch


def _window(extent: np.ndarray, people: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    spot = rng.random(2)
    if len(people) and rng.random() < WINDOWS_ON_PEOPLE:
        spot = rng.choice(people).reshape(2, 2).mean(axis=0)
    corner = (spot - extent * rng.uniform(0.15, 0.85, 2)).clip(0, 1 - extent)
    return np.concatenate([corner, corner + extent])
