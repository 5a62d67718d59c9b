"""Descriptions of source videos, and the errors of reading them. Importing this loads no decoder."""

import os
from dataclasses import dataclass
from pathlib import Path

from actorlab.core.errors import Problem, UserError

COMMON_VIDEO_EXTENSIONS = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
# The formats of cameras and recorders. Such a file often lies beside a copy in one of the common formats.
VIDEO_EXTENSIONS = COMMON_VIDEO_EXTENSIONS | {
    *(".3g2", ".asf", ".dav", ".divx", ".dv", ".f4v", ".ivf", ".m2t", ".mod", ".mpe", ".mxf", ".nut", ".ogm", ".ogv"),
    *(".qt", ".rm", ".rmvb", ".tod", ".trp", ".vob", ".vro", ".wtv", ".y4m"),
    *(".264", ".265", ".avc", ".h264", ".h265", ".hevc", ".m1v", ".m2v", ".mjpeg", ".mjpg", ".mpv", ".obu"),
}
IMAGE_EXTENSIONS = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})


@dataclass(frozen=True)
class Media:
    """A source video: a video file, a folder of frames or one still image.

    Only the frames that are displayed from `start` to `end` seconds are read. They keep their original times.
    """

    path: Path
    fps: float | None = None  # the frame rate, if `path` is a folder of frames
    start: float | None = None
    end: float | None = None
    max_pixels: float | None = None  # a video with a larger frame raises `FrameTooLarge` at that frame

    @property
    def is_still(self) -> bool:
        """Whether this is a single image."""
        return is_image(self.path)

    def files(self) -> list[Path]:
        """List the files that hold the video: the images of a folder, or the one file."""
        return sorted(filter(is_image, self.path.iterdir())) if self.path.is_dir() else [self.path]


class UnreadableVideo(UserError):
    """A source video cannot be read. `reason` is a clause that says why, such as "it has no frames"."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read the video {self.path}: {self.reason}"

    def as_problem(self, fix: str = "replace the file with a complete copy.") -> Problem:
        """Convert this error to a `Problem`, to be reported together with others."""
        return Problem(str(self.path), None, self.reason, "Unreadable video", fix)


class FrameTooLarge(UserError):
    """A frame has more pixels than `Media.max_pixels` allows."""

    def __init__(self, pixels: int) -> None:
        super().__init__(f"A frame has {pixels:,} pixels, which is over the limit.")
        self.pixels = pixels


def is_image(path: Path) -> bool:
    """Tell whether a path has an image's extension and is not hidden."""
    return path.suffix.lower() in IMAGE_EXTENSIONS and not path.name.startswith(".")


def printable_name(name: str) -> str:
    """Make a file name valid UTF-8, as a table's cells must be, by writing any other byte as `%xx`."""
    return os.fsencode(name).decode(errors="backslashreplace").replace("\\x", "%")
