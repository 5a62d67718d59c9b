"""The one preprocessing path: what the model sees of a keyframe, in training and after it."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from actorlab.core.section import Section
from actorlab.video.crops import Cut, even, expand, mirrored, scaled_size
from actorlab.video.reader import Video

LONGEST_SIDE = 2.5  # of a whole frame, in short sides


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value,)


Sizes = Annotated[tuple[Annotated[int, Field(ge=8, multiple_of=2)], ...], BeforeValidator(_listed), Field(min_length=1)]


class Look(NamedTuple):
    """One way of seeing a clip. `seed` decides the rest of the augmentation, and None is no augmentation."""

    size: int
    flip: bool = False
    seed: tuple[int, ...] | None = None


class ClipSettings(Section):
    frames: int = Field(16, ge=1, description="Frames in a clip; the keyframe is number frames // 2")
    stride: int = Field(4, ge=0, description="Distance between them, in ticks of `fps`; 0 repeats the keyframe")
    fps: float = Field(30, gt=0, description="The clock of `stride`, whatever each video's own rate is")
    size: Sizes = Field((224,), description="Side of a crop, or short side of a whole frame; each step draws one")
    test_size: Sizes | None = Field(None, description="After training; scores are averaged. null: the largest `size`")
    expand: float = Field(1.5, ge=1, description="Boxes grow by up to this in training, and by this after it")
    jitter: float = Field(0, ge=0, lt=0.5, description="Training moves each edge by up to this share of the box")
    test_growth: tuple[float, float] = Field((1, 1), description="Further factors of width and height after training")
    scene_zoom: float = Field(1.43, ge=1, description="Training zooms into the scene by up to this")
    flip: bool = Field(True, description="Mirror half of the training clips")
    test_flip: bool = Field(False, description="After training, average each clip's scores with its mirror image's")
    flip_swaps: tuple[tuple[str, str], ...] = Field((), description="Pairs of classes that a mirror exchanges")

    def times(self, keyframe: float, own_slow_frames: int = 0) -> np.ndarray:
        """AlphAction's slow path has a frame of its own amid each run of `own_slow_frames` frames. Those come last."""
        steps = np.arange(self.frames) - self.frames // 2
        slow = steps.reshape(-1, own_slow_frames).mean(axis=1) if own_slow_frames else steps[:0]
        return keyframe + np.append(steps, slow) * self.stride / self.fps

    def test_looks(self) -> list[Look]:
        flips = (False, True) if self.test_flip else (False,)
        return [Look(size, flip) for size in self.test_size or [max(self.size)] for flip in flips]


@dataclass(frozen=True)
class View:
    """The rectangles of one look at one keyframe. The people and the scene share the flip."""

    look: Look
    people: np.ndarray
    scene_zoom: float = 1.0
    scene_shift: tuple[float, float] = (0.5, 0.5)

    @classmethod
    def of(cls, settings: ClipSettings, look: Look, people: np.ndarray) -> View:
        if look.seed is None:
            return cls(look, expand(people, settings.expand * np.array(settings.test_growth)))
        rng = np.random.default_rng(look.seed)
        moves = rng.uniform(-settings.jitter, settings.jitter, people.shape) * np.tile(people[:, 2:] - people[:, :2], 2)
        grown = expand(people + moves, rng.uniform(1, settings.expand, (len(people), 1)))
        return cls(look, grown, rng.uniform(1, settings.scene_zoom), (rng.random(), rng.random()))

    def scene_box(self, width: int, height: int) -> np.ndarray:
        """A square: with no zoom or shift, the largest one in the centre."""
        extent = min(width, height) / self.scene_zoom / np.array([width, height])
        corner = (1 - extent) * self.scene_shift
        return np.concatenate([corner, corner + extent])

    def crops(self, into: list[np.ndarray], video: Video, times: np.ndarray) -> Cut:
        """A crop of each person and then, if there is one more to fill, of the scene."""
        boxes = np.vstack([self.people, self.scene_box(video.width, video.height)])
        return Cut(into, video, times, boxes[: len(into)], self.look.flip)

    def frame_size(self, video: Video) -> tuple[int, int]:
        """The width and height at which whole frames are seen."""
        return even(scaled_size(video.width, video.height, self.look.size, LONGEST_SIDE * self.look.size))

    def people_in_frame(self, video: Video) -> np.ndarray:
        """Their boxes, in the pixels of those frames."""
        boxes = mirrored(self.people) if self.look.flip else self.people
        return boxes.clip(0, 1) * np.tile(self.frame_size(video), 2)
