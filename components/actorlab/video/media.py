"""What a dataset calls a video: a file, a folder of frames, or one still image."""

import os
from dataclasses import dataclass
from pathlib import Path

from actorlab.core.errors import Problem, UserError

COMMON_VIDEO_EXTENSIONS = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
# What cameras and recorders write. Such a file often lies beside a copy in one of the common formats.
VIDEO_EXTENSIONS = COMMON_VIDEO_EXTENSIONS | {
    *(".3g2", ".asf", ".dav", ".divx", ".dv", ".f4v", ".ivf", ".m2t", ".mod", ".mpe", ".mxf", ".nut", ".ogm", ".ogv"),
    *(".qt", ".rm", ".rmvb", ".tod", ".trp", ".vob", ".vro", ".wtv", ".y4m"),
    *(".264", ".265", ".avc", ".h264", ".h265", ".hevc", ".m1v", ".m2v", ".mjpeg", ".mjpg", ".mpv", ".obu"),
}
IMAGE_EXTENSIONS = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})


@dataclass(frozen=True)
class Media:
    """Only the frames shown from `start` to `end` are stored. They keep their times."""

    path: Path
    fps: float | None = None  # of a folder of frames
    start: float | None = None
    end: float | None = None
    max_pixels: float | None = None  # a video with a larger frame raises `FrameTooLarge` at that frame

    @property
    def is_still(self) -> bool:
        return is_image(self.path)

    def files(self) -> list[Path]:
        return sorted(filter(is_image, self.path.iterdir())) if self.path.is_dir() else [self.path]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_EXTENSIONS and not path.name.startswith(".")


def printable_name(name: str) -> str:
    """A file's name need not be UTF-8, and a table's cells must be."""
    return os.fsencode(name).decode(errors="backslashreplace").replace("\\x", "%")


class FrameTooLarge(UserError):
    def __init__(self, pixels: int) -> None:
        super().__init__(f"A frame has {pixels:,} pixels, which is over the limit.")
        self.pixels = pixels


class UnreadableVideo(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read the video {self.path}: {self.reason}"

    def as_problem(self, fix: str = "replace the file with a whole copy.") -> Problem:
        return Problem(str(self.path), None, self.reason, "Unreadable video", fix)
