"""Datasets that are each large in one dimension: generated videos with synthetic labels."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd

from actorlab.data.tables import BOX
from benchmarks import ava_files
from benchmarks.videos import generate_video, loop_video

Shape = Callable[[Path, int], pd.DataFrame]  # fills a folder with videos, at this scale, and returns their people
SHORT_VIDEOS = 12  # small videos beside a large one, so that each split has some


def write_noise_video(path: Path, number: int, frames: int = 10, rate: Fraction = Fraction(10)) -> None:
    """Write a tiny video of noise, which differs for every `number`."""
    frame = av.VideoFrame.from_ndarray(np.random.default_rng(number).integers(0, 256, (24, 32, 3), np.uint8))
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=rate)
        stream.cctx.width, stream.cctx.height, stream.cctx.thread_count = 32, 24, 1
        for frame.pts in range(frames):
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def random_boxes(names: Iterable[str], seconds: Iterable[float], people: int) -> pd.DataFrame:
    """Return this many random boxes at each time of each video."""
    table = pd.MultiIndex.from_product([names, seconds, range(people)]).to_frame(False, ["video", "seconds", "person"])
    corner = np.random.default_rng(0).uniform(0, (0.9, 0.7), (len(table), 2))
    table[BOX] = np.hstack([corner, corner + np.array([0.1, 0.3])]).round(3)
    return table.drop(columns="person")


def short_videos(folder: Path, count: int) -> pd.DataFrame:
    """Write many short videos, and return their boxes."""
    names = [f"short-{number:05}" for number in range(count)]
    for number, name in enumerate(names):
        write_noise_video(folder / f"{name}.mp4", number)
    return random_boxes(names, [0.5], 2)


def long_video(width: int, height: int, minutes: float, people: int, folder: Path) -> pd.DataFrame:
    """Write one long video and a few short ones, and return their boxes."""
    loop_video(generate_video(folder.with_name("loop.mp4"), width, height, frames=60), minutes, folder / "film.mp4")
    boxes = random_boxes(["film"], range(1, round(60 * minutes)), people)
    return pd.concat([boxes, short_videos(folder, SHORT_VIDEOS)], ignore_index=True)


def many_labels(folder: Path, scale: int) -> pd.DataFrame:
    """Write tiny videos as long as AVA's, and return as many boxes as AVA has at a scale of 10."""
    people = ava_files.people(50 * scale, np.random.default_rng(0))
    for number, name in enumerate(people.video.cat.categories):
        write_noise_video(folder / f"{name}.mp4", number, frames=180, rate=Fraction(1, 10))
    return people


# The comments give each dataset's size at a scale of 10.
SHAPES: dict[str, Shape] = {
    "1080p": lambda folder, scale: long_video(1920, 1080, scale / 10, 5, folder),  # a minute
    "hour": lambda folder, scale: long_video(426, 240, 6 * scale, 2, folder),
    "crowd": lambda folder, scale: long_video(854, 480, 1, 10 * scale, folder),  # 100 people in a frame
    "videos": lambda folder, scale: short_videos(folder, 1000 * scale),
    "labels": many_labels,  # 1.6 million
}
