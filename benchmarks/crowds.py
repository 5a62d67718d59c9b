"""Generated crowds, in which most people overlap another so much that plain NMS keeps only one of the two."""

import random
from pathlib import Path

import pandas as pd

from actorlab.data import sample
from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.tables import BOX, KEYFRAME

FRAMES = 50


def generate_crowds(folder: Path, videos: dict[str, int]) -> None:
    """Write a dataset with `videos[split]` videos in each split. Every frame is a new scene and a keyframe."""
    rng, rows, keyframes, boxes = random.Random(0), [], [], []
    for name, split in [(f"{split}-{number}", split) for split, count in videos.items() for number in range(count)]:
        scenes = {frame / sample.FPS: _crowd(rng) for frame in range(FRAMES)}
        pictures = [sample.draw_figures(sample.draw_ground(rng), figures) for figures in scenes.values()]
        sample.write_lossless_video(pictures, folder / f"videos/{name}.mkv")
        rows.append((name, f"videos/{name}.mkv", sample.WIDTH, sample.HEIGHT, split, []))
        keyframes += [(name, seconds) for seconds in scenes]
        boxes += [(name, seconds, *figure.box) for seconds, figures in scenes.items() for figure in figures]
    Dataset(
        Manifest(sources=("crowds",), classes={}, multi_label=True),
        pd.DataFrame(rows, columns=["video", "path", "width", "height", "split", "labelled"]),
        pd.DataFrame(keyframes, columns=KEYFRAME),
        pd.DataFrame(boxes, columns=[*KEYFRAME, *BOX]),
    ).save(folder)


def _crowd(rng: random.Random) -> list[sample.Figure]:
    """Place ten people at random, most with another a few pixels away, and return them from back to front."""
    places = []
    for _ in range(10):
        x, y = rng.randint(4, sample.WIDTH - 16), rng.randint(4, sample.HEIGHT - 28)
        places.append((x, y))
        if rng.random() < 0.6:
            places.append((x + rng.choice([-4, -3, -2, 2, 3, 4]), y + rng.randint(-4, 4)))
    return [sample.Figure(x, y, sample.random_colour(rng, 120, 256)) for x, y in sorted(places, key=lambda at: at[1])]
