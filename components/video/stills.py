"""Image files as a video."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from actorlab.components.video.media import Media, UnreadableVideo
from actorlab.components.video.timeline import Timeline


class ImageSource:
    """A folder of numbered frames, or a still image, which is shown for one second."""

    pixel_aspect = 1.0

    def __init__(self, media: Media) -> None:
        if not media.is_still and not media.fps:
            raise UnreadableVideo(media.path, "it is a folder of frames, which needs their rate: import with --fps")
        self._files = [media.path] if media.is_still else _in_order(media)
        self._fps = 1.0 if media.is_still else media.fps or 1.0
        self.starts: list[float] = []

    def frames(self) -> Iterator[av.VideoFrame]:
        for number, path in enumerate(self._files):
            self.starts.append(number / self._fps)
            yield av.VideoFrame.from_ndarray(_load(path), format="rgb24")

    def timeline(self) -> Timeline:
        return Timeline(np.round(self.starts, 6), round(len(self.starts) / self._fps, 6))

    def skip_to_end(self) -> float:
        for last in self._files[1:][-1:]:
            _load(last)
        return len(self._files) / self._fps


def _load(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip these to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.asarray(upright.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableVideo(path, f"it is damaged, cut short or not an image ({error})") from error


def _in_order(media: Media) -> list[Path]:
    """By the last number in each name. A missing frame would shift the time of all that follow it."""
    numbered = []
    for path in media.files():
        digits = re.findall(r"\d+", path.stem)
        if not digits:
            raise UnreadableVideo(media.path, f"{path.name} has no frame number")
        numbered.append((int(digits[-1]), path))
    numbered.sort()
    for (number, path), (following, next_path) in pairwise(numbered):
        if following != number + 1:
            raise UnreadableVideo(media.path, f"its frames are not consecutive: {next_path.name} follows {path.name}")
    return [path for _, path in numbered]
