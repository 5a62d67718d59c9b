"""The commands as a user calls them, on each shape of dataset, and on one of ten times its size.

The model is the sample's, trained for a few steps, so that what is timed is everything around the network. There is no
peer: `ratio` is the least, over commands and shapes, of ten times the small job's time or memory over the large one's.
That includes start-up, so read the figures themselves as well. SHAPES=hour,videos chooses among the shapes.
"""

import json
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

from actorlab.runtime.params_file import write_params
from benchmarks import ava_files
from benchmarks.harness import CommandCost, cpu_name, measure_command, run
from benchmarks.shapes import SHAPES
from benchmarks.untrained import save_bundle

SETTINGS = {"train.steps": 20, "detector.members": {}, "propose.boxes": "truth", "clip.flip_swaps": []}


def measure(shape: str, scale: int, folder: Path) -> dict[str, CommandCost]:
    """Generate a dataset of this shape and scale, and measure each command on it."""
    (videos := folder / "videos").mkdir()
    labels = ava_files.labels(SHAPES[shape](videos, scale), np.random.default_rng(0))
    source, names = ava_files.write(labels, folder / "labels.csv"), ava_files.write_label_map(folder / "labels.pbtxt")
    # A large video is trained on, and `evaluate` is then asked for that split.
    split = ["split=train"] if (film := videos / "film.mp4").exists() else []
    commands = {
        "import": ["ava", source, "--labels", names, "--videos", videos, "--out", "data"],
        "prepare": [],
        "train-action": [],
        "evaluate": split,
        "predict": [
            save_bundle(folder, 10 * scale if shape == "crowd" else 5),
            film if split else videos,
            "--out",
            "out",
        ],
    }
    if shape == "labels":  # its videos are stand-ins
        del commands["predict"]
    run("actorlab", "init", folder / "workspace", "--recipe", "sample")
    with chdir(folder / "workspace"):
        write_params(Path("params.yaml"), SETTINGS)
        costs = {}
        for name, arguments in commands.items():
            costs[name] = cost = measure_command("actorlab", name, *arguments)
            print(f"{shape} x{scale} {name}: {cost.wall_seconds} s, {cost.peak_gb} GB", file=sys.stderr)
    return costs


def main() -> None:
    figures = {}
    for shape in os.environ.get("SHAPES", ",".join(SHAPES)).split(","):
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            small, large = measure(shape, 1, Path(first)), measure(shape, 10, Path(second))
        for name in small:
            for kind in ("wall_seconds", "peak_gb"):
                figures[f"{shape}/{name}/{kind}"] = getattr(small[name], kind), getattr(large[name], kind)
    ratio = min(10 * small / large for small, large in figures.values())
    print(json.dumps({"name": "wide", "ratio": round(ratio, 2), "cpu": cpu_name(), **figures}))


if __name__ == "__main__":
    main()
