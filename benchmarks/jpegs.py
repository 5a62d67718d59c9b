"""Videos as other tools keep them: a folder of JPEG frames, beside the same video in our store."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np

from actorlab.video.media import Media
from actorlab.video.store import StoredVideo, StoreSettings, ingest, open_stored
from benchmarks.footage import videos

FRAME = "{:05}.jpg"


@dataclass(frozen=True)
class Copies:
    source: Path
    stored: StoredVideo
    frames: Path

    @classmethod
    def of(cls, source: Path, folder: Path) -> Copies:
        """Both at 480p at most."""
        ingest(Media(source), folder / "stored", StoreSettings(max_short_side=480))
        stored = open_stored(folder / "stored")
        return cls(source, stored, dump_jpegs(source, folder / "frames", stored.width, stored.height))


def on_each_video(measure: Callable[[Copies], dict]) -> dict[str, dict]:
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        return {name: measure(Copies.of(path, Path(scratch, name))) for name, path in videos(Path(scratch)).items()}


def dump_jpegs(source: Path, folder: Path, width: int, height: int) -> Path:
    """At OpenCV's default quality of 95, as MMAction2's own frame extractor writes them."""
    folder.mkdir(parents=True)
    with av.open(source) as container:
        for number, frame in enumerate(container.decode(video=0)):
            picture = frame.reformat(width, height, "yuv420p", interpolation="BICUBIC").to_ndarray(format="bgr24")
            cv2.imwrite(str(folder / FRAME.format(number)), picture)
    return folder


def read_crops(folder: Path, numbers: np.ndarray, rectangles: np.ndarray, size: int, flip: bool) -> np.ndarray:
    """For where MMAction2 is absent, or would decode for each rectangle: (rectangles, frames, size, size, 3)."""
    crops = np.empty((len(rectangles), len(numbers), size, size, 3), np.uint8)
    for place, number in enumerate(numbers):
        picture = cv2.imread(str(folder / FRAME.format(number)), cv2.IMREAD_COLOR_RGB)
        for (x1, y1, x2, y2), crop in zip(rectangles, crops[:, place], strict=True):
            cv2.resize(picture[y1:y2, x1:x2], (size, size), dst=crop)
            if flip:
                cv2.flip(crop, 1, dst=crop)
    return crops
