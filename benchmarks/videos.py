"""The videos to measure on, and their copies in our clip store and as folders of JPEG frames."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np

from actorlab.video.media import Media
from actorlab.video.store import StoredVideo, StoreSettings, ingest, open_stored

FRAME = "{:05}.jpg"


def benchmark_videos(scratch: Path, frames: int = 800) -> dict[str, Path]:
    """Return a generated video, and PETS 2009 if ACTORLAB_TEST_DATA is set."""
    found = {"generated": generate_video(scratch / "generated.mp4", frames=frames)}
    if "ACTORLAB_TEST_DATA" in os.environ:
        found["pets2009"] = Path(os.environ["ACTORLAB_TEST_DATA"], "data/pets2009/S2L1.avi")
    return found


@dataclass(frozen=True)
class VideoCopies:
    """One video as its source file, in our clip store, and as a folder of JPEG frames."""

    source: Path
    stored: StoredVideo
    frames: Path

    @classmethod
    def of(cls, source: Path, folder: Path) -> VideoCopies:
        """Make both copies in the folder, at 480p at most."""
        ingest(Media(source), folder / "stored", StoreSettings(max_short_side=480))
        stored = open_stored(folder / "stored")
        return cls(source, stored, dump_jpegs(source, folder / "frames", stored.width, stored.height))


def on_each_video(measure: Callable[[VideoCopies], dict]) -> dict[str, dict]:
    """Run a measurement on the copies of each benchmark video, and return the results by name."""
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        return {
            name: measure(VideoCopies.of(path, Path(scratch, name)))
            for name, path in benchmark_videos(Path(scratch)).items()
        }


def dump_jpegs(source: Path, folder: Path, width: int, height: int) -> Path:
    """Write every frame as a JPEG at OpenCV's default quality of 95, as MMAction2's frame extractor does."""
    folder.mkdir(parents=True)
    with av.open(source) as container:
        for number, frame in enumerate(container.decode(video=0)):
            picture = frame.reformat(width, height, "yuv420p", interpolation="BICUBIC").to_ndarray(format="bgr24")
            cv2.imwrite(str(folder / FRAME.format(number)), picture)
    return folder


def read_crops(folder: Path, numbers: np.ndarray, rectangles: np.ndarray, size: int, flip: bool) -> np.ndarray:
    """Read crops from JPEG frames, as uint8 (rectangles, frames, size, size, 3).

    This stands in for MMAction2 where that is not installed, or would decode the frames again for each rectangle.
    """
    crops = np.empty((len(rectangles), len(numbers), size, size, 3), np.uint8)
    for place, number in enumerate(numbers):
        picture = cv2.imread(str(folder / FRAME.format(number)), cv2.IMREAD_COLOR_RGB)
        for (x1, y1, x2, y2), crop in zip(rectangles, crops[:, place], strict=True):
            cv2.resize(picture[y1:y2, x1:x2], (size, size), dst=crop)
            if flip:
                cv2.flip(crop, 1, dst=crop)
    return crops


def generate_video(path: Path, width: int = 854, height: int = 480, frames: int = 300) -> Path:
    """Write a video that pans slowly over a texture of several scales, while textured blocks cross it."""
    rng = np.random.default_rng(0)
    canvas = np.full((height + frames, width + frames, 3), 128.0)
    for grain, strength, channels in ((96, 35, 3), (24, 18, 1), (6, 8, 1), (2, 3, 1)):
        noise = rng.normal(0, strength, (canvas.shape[0] // grain, canvas.shape[1] // grain, channels))
        canvas += np.atleast_3d(cv2.resize(noise, canvas.shape[1::-1], interpolation=cv2.INTER_CUBIC))
    canvas = canvas.clip(0, 255).astype(np.uint8)
    walkers = rng.integers([0, 0, -4], [width, height - 160, 5], (8, 3))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"crf": "18", "preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = width, height
        for number in range(frames):
            picture = canvas[number // 3 :, number // 2 :][:height, :width].copy()
            for start, top, speed in walkers:
                left = (start + speed * number) % (width - 60)
                picture[top : top + 160, left : left + 60] = canvas[top : top + 160, start : start + 60, ::-1]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path


def loop_video(source: Path, minutes: int, path: Path) -> Path:
    """Repeat the source for this many minutes, without encoding it again."""
    with av.open(source) as reading, av.open(path, "w") as writing:
        stream = writing.add_stream_from_template(original := reading.streams.video[0])
        packets = [(bytes(one), one.pts, one.dts, one.is_keyframe) for one in reading.demux(original) if one.size]
        for shift in range(0, int(60 * minutes / original.time_base), original.duration):
            for content, pts, dts, is_keyframe in packets:
                packet = av.Packet(content)
                packet.pts, packet.dts, packet.is_keyframe = pts + shift, dts + shift, is_keyframe
                packet.stream, packet.time_base = stream, original.time_base
                writing.mux(packet)
    return path
