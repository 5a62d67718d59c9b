"""Image files as a video."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from actorlab.video.media import Media, UnreadableVideo
from actorlab.video.timeline import Gap, GapCause, Timeline


class ImageSource:
    """A folder of numbered frames, or a still image, which is shown for one second."""

    pixel_aspect = 1.0

    def __init__(self, media: Media) -> None:
        if not media.is_still and not media.fps:
            raise UnreadableVideo(media.path, "it is a folder of frames, which needs their rate: import with --fps")
        files = {0: media.path} if media.is_still else numbered_frames(media)
        numbers, fps = list(files) or [0], 1.0 if media.is_still else media.fps or 1.0
        self._files = list(files.values())
        # When each picture appears, and then when the last one ends.
        self._times = (np.array([*numbers, numbers[-1] + frame_step(numbers)]) - first_frame_number(numbers)) / fps
        self.starts: list[float] = []
        self.gaps: list[Gap] = []

    def frames(self) -> Iterator[av.VideoFrame]:
        """The pictures that can be read. The others leave gaps."""
        unreadable = 0
        for (start, end), path in zip(pairwise(self._times.round(6).tolist()), self._files, strict=False):
            self.starts.append(start)
            try:
                picture = _load(path)
            except UnreadableVideo:
                if (unreadable := unreadable + 1) == len(self._files):
                    raise
                since = self.gaps.pop().start if self.gaps and self.gaps[-1].end == start else start
                self.gaps.append(Gap(since, end, GapCause.DAMAGED))
            else:
                yield av.VideoFrame.from_ndarray(picture, format="rgb24")

    def timeline(self) -> Timeline:
        return Timeline(np.round(self.starts, 6), float(self._times[len(self.starts)].round(6)), tuple(self.gaps))

    def skip_to_end(self) -> float:
        for last in self._files[1:][-1:]:
            _load(last)
        return float(self._times[-1])


def _load(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip these to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.asarray(upright.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableVideo(path, f"it is damaged, cut short or not an image ({error})") from error


def numbered_frames(media: Media) -> dict[int, Path]:
    """A folder's pictures in order, by the last number in each name. They are every frame, or every nth."""
    numbered = []
    for path in media.files():
        digits = re.findall(r"\d+", path.stem)
        if not digits:
            raise UnreadableVideo(media.path, f"{path.name} has no frame number")
        numbered.append((int(digits[-1]), path))
    numbered.sort()
    step = min((following - number for (number, _), (following, _) in pairwise(numbered)), default=1)
    for (number, path), (following, next_path) in pairwise(numbered):
        # One picture a second of 29.97 is sometimes 29 frames after the last, and sometimes 30.
        if not 0 < following - number <= step + (step > 1):
            raise UnreadableVideo(media.path, f"its frames are not evenly spaced: {next_path.name} follows {path.name}")
    return dict(numbered)


def frame_step(numbers: Sequence[int]) -> int:
    """1 if a folder holds every frame, or n if it holds every nth."""
    return round((numbers[-1] - numbers[0]) / (len(numbers) - 1)) if len(numbers) > 1 else 1


def first_frame_number(numbers: Sequence[int]) -> int:
    """The number of the frame at 0 s. Every nth frame keeps its number in the whole video, from 0 or from 1."""
    step = frame_step(numbers)
    return numbers[0] if step == 1 else int(numbers[0] % step == 1)
