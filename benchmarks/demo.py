"""How much of `actorlab demo` is fixed cost: imports, starting Ray and its workers, MLflow, DVC and loading models.

That is timed as the same demo with next to nothing to compute: 8 videos for 120, and 2 steps in every training.
`ratio` is the 40 seconds that it may take, over the seconds that it takes.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import cpu_name, measure_command

TARGET_SECONDS = 40
# As in the whole demo, one process makes the workspace and the sample, and runs everything.
IDLE_DEMO = """
import sys
from pathlib import Path

from actorlab.cli import demo, main
from actorlab.runtime.params_file import write_params

root = Path(sys.argv[1])
demo.create_workspace(root, "sample")
demo.generate_sample(root / "data", train_videos=6, test_videos=2)
little = {"train.steps": 2, "detector.train.steps": 2, "data.validation": 0.25, "propose.max_people": 2}
write_params(root / "params.yaml", little | {"propose.threshold": 0, "promote.minimum": 0})
demo.BRIEFLY = ("sweep.first_look=0.5",)
main.main(["demo", str(root)])
"""


def main() -> None:
    """Time the whole demo and the idle one."""
    with tempfile.TemporaryDirectory() as scratch:
        whole = measure_command("actorlab", "demo", Path(scratch, "whole")).wall_seconds
        fixed = measure_command(sys.executable, "-c", IDLE_DEMO, Path(scratch, "idle")).wall_seconds
    figures = {"seconds": round(whole), "fixed_seconds": round(fixed, 1), "fixed_share": round(fixed / whole, 2)}
    print(json.dumps({"name": "demo", "ratio": round(TARGET_SECONDS / fixed, 2), **figures, "cpu": cpu_name()}))


if __name__ == "__main__":
    main()
