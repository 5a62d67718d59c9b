"""`actorlab import` and `actorlab check` on as many label rows as AVA has, and on ten times that.

There is no peer: `ratio` is above 1 where ten times the rows take less than ten times as long.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import ava_files
from benchmarks.harness import cpu_name, measure_command
from benchmarks.shapes import many_labels


def measure(scale: int, folder: Path) -> dict[str, float]:
    """Import and check a dataset of this scale, and return the time and memory of each command."""
    (folder / "videos").mkdir()
    rows = ava_files.labels(many_labels(folder / "videos", scale), np.random.default_rng(0))
    source, labels = ava_files.write(rows, folder / "labels.csv"), ava_files.write_label_map(folder / "labels.pbtxt")
    options = ["--labels", labels, "--videos", folder / "videos", "--out", folder / "data"]
    costs = {"import": measure_command("actorlab", "import", "ava", source, *options)}
    costs["check"] = measure_command("actorlab", "check", folder / "data", "--json")
    assert sum(json.loads(costs["check"].output)["classes"].values()) == len(rows)
    figures = {
        f"{name}_{kind}": getattr(cost, kind) for name, cost in costs.items() for kind in ("wall_seconds", "peak_gb")
    }
    return {"rows": len(rows), **figures}


def main() -> None:
    sizes = {}
    for name, scale in (("ava", 10), ("ten_times", 100)):
        with tempfile.TemporaryDirectory() as scratch:
            sizes[name] = measure(scale, Path(scratch))
    small, large = (size["import_wall_seconds"] + size["check_wall_seconds"] for size in sizes.values())
    print(json.dumps({"name": "labels", "ratio": round(10 * small / large, 2), "cpu": cpu_name(), **sizes}))


if __name__ == "__main__":
    main()
