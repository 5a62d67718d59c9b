"""How much of `actorlab demo` is fixed cost: imports, Ray's starts, MLflow, DVC and loading models.

That is timed as the same demo with next to nothing to compute: 8 videos for 120, and 2 steps in every training.
`ratio` is the quarter that it may be, over the share that it is.
"""

import json
import sys
import tempfile
from pathlib import Path

from actorlab.data.sample import generate_sample
from actorlab.runtime.params_file import write_params
from benchmarks.harness import cpu_name, measure_command

IDLE = {"train.steps": 2, "detector.train.steps": 2, "data.validation": 0.25, "propose.threshold": 0}
IDLE_DEMO = """
from pathlib import Path
from actorlab.cli import demo
demo.BRIEFLY = "sweep.first_look=0.5",
demo.demo(Path("{}"))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        whole, idle = measure_command("actorlab", "demo", Path(scratch, "whole")).wall_seconds, Path(scratch, "idle")
        fixed = measure_command("actorlab", "init", idle, "--recipe", "sample").wall_seconds
        generate_sample(idle / "data", train_videos=6, test_videos=2)
        write_params(idle / "params.yaml", IDLE | {"propose.max_people": 2, "promote.minimum": 0})
        fixed += measure_command(sys.executable, "-c", IDLE_DEMO.format(idle)).wall_seconds
    figures = {"seconds": round(whole), "fixed_seconds": round(fixed), "fixed_share": round(fixed / whole, 2)}
    print(json.dumps({"name": "demo", "ratio": round(whole / 4 / fixed, 2), **figures, "cpu": cpu_name()}))


if __name__ == "__main__":
    main()
