"""What costs time when there is nothing to do: `actorlab --help`, and `dvc repro` with nothing changed.

`ratio` is the half second that `--help` may take, over what it takes.
"""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from actorlab.data.sample import generate_sample
from actorlab.runtime.params_file import write_params
from benchmarks.harness import cpu_name, run, time_against_peer

ALLOWED_MS = 500
SHORT_TRAINING = {"train.steps": 2, "detector.members": {}, "propose.boxes": "truth"}


def main() -> None:
    listing = time_against_peer(lambda: run("actorlab", "--help"), lambda: run(sys.executable, "-c", ""), 1, repeats=15)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        run("actorlab", "init", ".", "--recipe", "sample")
        generate_sample(Path("data"))
        write_params(Path("params.yaml"), SHORT_TRAINING)
        run("dvc", "add", "data")
        first, second = (run("dvc", "repro").count("Running stage") for _ in range(2))
        if second or not first:
            sys.exit(f"dvc repro ran {first} stages, and then {second} with nothing changed.")
        idle = time_against_peer(lambda: run("dvc", "repro"), lambda: run("dvc", "status"), 1)
    figures = {"ratio": round(ALLOWED_MS / listing["ours_ms"], 2), "help": listing, "repro": idle}
    print(json.dumps({"name": "startup", **figures, "stages_run_again": second, "cpu": cpu_name()}))


if __name__ == "__main__":
    main()
