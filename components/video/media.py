"""What a dataset calls a video: a file, a folder of frames, or one still image."""

import os
from dataclasses import dataclass
from pathlib import Path

from actorlab.components.errors import Problem, UserError

VIDEO_EXTENSIONS = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
IMAGE_EXTENSIONS = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})


@dataclass(frozen=True)
class Media:
    """Only the frames shown from `start` to `end` are stored. They keep their times."""

    path: Path
    fps: float | None = None  # of a folder of frames
    start: float | None = None
    end: float | None = None

    @property
    def is_still(self) -> bool:
        return is_image(self.path)

    def files(self) -> list[Path]:
        return sorted(filter(is_image, self.path.iterdir())) if self.path.is_dir() else [self.path]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_EXTENSIONS and not path.name.startswith(".")


def printable(name: str) -> str:
    """A file's name need not be UTF-8, and a table's cells must be."""
    return os.fsencode(name).decode(errors="backslashreplace").replace("\\x", "%")


class UnreadableVideo(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read the video {self.path}: {self.reason}"

    def as_problem(self, fix: str = "replace the file with a whole copy.") -> Problem:
        return Problem(str(self.path), None, self.reason, "Unreadable video", fix)
