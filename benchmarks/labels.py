"""`actorlab import` and `actorlab check` on as many label rows as AVA has, and on ten times that.

There is no peer: `ratio` is above 1 where ten times the rows take less than ten times as long.
"""

import json
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from benchmarks import ava_files
from benchmarks.harness import cost_of, processor

VIDEOS = 500


def stand_in(path: Path) -> Path:
    """Half an hour of black, so that the labels are what is timed."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=Fraction(1, 10))
        stream.width = stream.height = 32
        for _ in range(180):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        container.mux(stream.encode())
    return path


def measure(videos: int, folder: Path) -> dict[str, float]:
    rng = np.random.default_rng(0)
    rows, film = ava_files.labels(ava_files.people(videos, rng), rng), stand_in(folder / "film.mp4")
    (folder / "videos").mkdir()
    for name in rows.video.cat.categories:
        (folder / "videos" / f"{name}.mp4").hardlink_to(film)
    source, labels = ava_files.write(rows, folder / "labels.csv"), ava_files.write_label_map(folder / "labels.pbtxt")
    options = ["--labels", labels, "--videos", folder / "videos", "--out", folder / "data"]
    costs = {"import": cost_of("actorlab", "import", "ava", source, *options)}
    costs["check"] = cost_of("actorlab", "check", folder / "data", "--json")
    assert sum(json.loads(costs["check"].output)["classes"].values()) == len(rows)
    figures = {
        f"{name}_{kind}": getattr(cost, kind) for name, cost in costs.items() for kind in ("wall_seconds", "peak_gb")
    }
    return {"rows": len(rows), **figures}


def main() -> None:
    sizes = {}
    for name, videos in (("ava", VIDEOS), ("ten_times", 10 * VIDEOS)):
        with tempfile.TemporaryDirectory() as scratch:
            sizes[name] = measure(videos, Path(scratch))
    small, large = (size["import_wall_seconds"] + size["check_wall_seconds"] for size in sizes.values())
    print(json.dumps({"name": "labels", "ratio": round(10 * small / large, 2), "cpu": processor(), **sizes}))


if __name__ == "__main__":
    main()
