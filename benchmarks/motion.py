"""Whether the `default` recipe learns motion, on classes that one frame can hardly or not at all tell apart.

`ratio` is the frame-mAP on true boxes of held-out videos over that of guessing, for the dataset on which it is lower.
"""

import json
import tempfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np

from actorlab.data.classes import rename_classes
from actorlab.data.dataset import Dataset
from actorlab.data.sample import CLASSES, MOTION_CLASSES, generate_sample
from actorlab.data.tables import KEYFRAME
from benchmarks.detector import import_pets
from benchmarks.harness import cpu_name, evaluation_figures, measure_command, real_data

TRUE_BOXES = "propose.boxes=truth"
PETS_CLASSES = "stand", "walk left", "walk right"
PETS_FRAMES_APART = 10
STANDING, WALKING = 0.1, 0.3  # speeds, in the person's own heights a second; between them nothing is labelled


def make_sample() -> None:
    """Write 18 videos of the sample to `data`, with only the classes that differ in movement."""
    generate_sample(Path("data"), train_videos=12, test_videos=6)
    others = dict.fromkeys(set(CLASSES) - set(MOTION_CLASSES))
    rename_classes(Dataset.load(Path("data")), others).save(Path("data"))


def make_pets() -> None:
    """Import PETS 2009 to `data`, and derive each box's action from its track over the surrounding second."""
    with tempfile.TemporaryDirectory() as scratch:
        import_pets(real_data("pets2009"), Path(scratch))
    dataset = Dataset.load(Path("data"))
    boxes = dataset.boxes.sort_values(["video", "track", "seconds"])
    width, height = dataset.videos.loc[0, ["width", "height"]]
    feet = boxes.assign(x=(boxes.x1 + boxes.x2) / 2 * width, y=boxes.y2 * height).groupby(["video", "track"])[
        ["x", "y"]
    ]
    moved = (feet.shift(-5) - feet.shift(5)).div((boxes.y2 - boxes.y1) * height, axis=0)
    kinds = [np.hypot(moved.x, moved.y) < STANDING, moved.x < -WALKING, moved.x > WALKING]
    actions = [[name] if name else None for name in np.select(kinds, PETS_CLASSES, "").tolist()]
    dataset = replace(dataset, boxes=boxes.assign(actions=actions).sort_values(KEYFRAME)).subsample(PETS_FRAMES_APART)
    dataset = dataset.with_manifest(classes=dict.fromkeys(PETS_CLASSES), multi_label=False)
    dataset.with_video_columns(labelled=[PETS_CLASSES] * len(dataset.videos)).save(Path("data"))


def measure(make_data: Callable[[], None]) -> dict[str, float]:
    """Train on a dataset, and return each class's AP and their mean."""
    with tempfile.TemporaryDirectory() as workspace, chdir(workspace):
        measure_command("actorlab", "init", ".")
        make_data()
        measure_command("actorlab", "train-action", TRUE_BOXES)
        figures = evaluation_figures("split=test", TRUE_BOXES)
    return {key: round(ap, 3) for key, ap in (figures["per_class"] | {"map": figures["map"]}).items()}


def main() -> None:
    results = {"sample": measure(make_sample), "pets": measure(make_pets)}
    ratio = min(results["sample"]["map"] * len(MOTION_CLASSES), results["pets"]["map"] * len(PETS_CLASSES))
    print(json.dumps({"name": "motion", "ratio": round(ratio, 2), **results, "cpu": cpu_name()}))


if __name__ == "__main__":
    main()
