"""The one preprocessing path: what the model sees of a keyframe, in training and after it."""

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from actorlab.components.section import Section
from actorlab.components.video.crops import cut, expand
from actorlab.components.video.reader import StoredVideo


class ClipSettings(Section):
    frames: int = Field(16, ge=1, description="Frames in a clip; the keyframe is number frames // 2")
    stride: int = Field(4, ge=0, description="Distance between them, in ticks of `fps`; 0 repeats the keyframe")
    fps: float = Field(30, gt=0, description="The clock of `stride`, whatever each video's own rate is")
    size: int = Field(224, ge=8, multiple_of=2, description="Side of each crop in training, in pixels")
    test_size: int | None = Field(None, ge=8, multiple_of=2, description="Side after training; null keeps `size`")
    expand: float = Field(1.5, ge=1, description="Boxes grow by up to this in training, and by this after it")
    scene_zoom: float = Field(1.43, ge=1, description="Training zooms into the scene by up to this")
    flip: bool = Field(True, description="Mirror half of the training clips")
    flip_swaps: tuple[tuple[str, str], ...] = Field((), description="Pairs of classes that a mirror exchanges")

    def times(self, keyframe: float) -> np.ndarray:
        return keyframe + (np.arange(self.frames) - self.frames // 2) * self.stride / self.fps


@dataclass(frozen=True)
class View:
    """How one clip is looked at. The people and the scene share the flip."""

    size: int
    expansions: np.ndarray  # one factor for each person
    flip: bool = False
    scene_zoom: float = 1.0
    scene_shift: tuple[float, float] = (0.5, 0.5)

    @classmethod
    def fixed(cls, settings: ClipSettings, people: int) -> "View":
        return cls(settings.test_size or settings.size, np.full(people, settings.expand))

    @classmethod
    def random(cls, settings: ClipSettings, people: int, rng: np.random.Generator) -> "View":
        return cls(
            settings.size,
            expansions=rng.uniform(1, settings.expand, people),
            flip=settings.flip and rng.random() < 0.5,
            scene_zoom=rng.uniform(1, settings.scene_zoom),
            scene_shift=(rng.random(), rng.random()),
        )

    def scene_box(self, width: int, height: int) -> np.ndarray:
        """A square: with no zoom or shift, the largest one in the centre."""
        extent = min(width, height) / self.scene_zoom / np.array([width, height])
        corner = (1 - extent) * self.scene_shift
        return np.concatenate([corner, corner + extent])


def read_clip(video: StoredVideo, times: np.ndarray, people: np.ndarray, view: View, scene: bool) -> np.ndarray:
    """A crop of each person and then, if asked, of the scene: uint8 (crops, frames, size, size, 3)."""
    boxes = expand(people, view.expansions)
    if scene:
        boxes = np.vstack([boxes, view.scene_box(video.width, video.height)])
    return cut(video, times, boxes, (view.size, view.size), view.flip)
