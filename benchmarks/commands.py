"""Every command on the sample, and each way to run a training or a prediction. The trainings take 2 steps.

It has no peer, and no ratio: these are the seconds that a user waits when there is little to compute.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from actorlab.data.sample import generate_sample
from actorlab.runtime.params_file import write_params
from benchmarks.harness import cpu_name, measure_command, run

SHORT_TRAINING = {"train.steps": 2, "detector.train.steps": 2, "propose.threshold": 0, "propose.max_people": 5}
MODEL, VIDEO = "models:/action@candidate", "data/videos/test-00.mkv"
COMMANDS = {
    "check": "actorlab check data",
    "preview": "actorlab preview data train-00 0.5 --out preview.png",
    "export-labels": "actorlab export-labels ava data --out labels",
    **{name: f"actorlab {name}" for name in ("prepare", "train-detector", "propose", "bank", "train-action")},
    **{name: f"actorlab {name}" for name in ("evaluate", "register", "doctor")},
    "promote": "actorlab promote promote.minimum=0",
    "compare": f"actorlab compare {MODEL} models/action",
    "predict": f"actorlab predict {MODEL} {VIDEO} --out runs/out",
    "export": f"actorlab export {MODEL} --out runs/onnx",
    "dvc repro": "dvc repro",
    "train-action by dvc": "dvc repro --force --single-item train-action",
    "train-action by mlflow": "mlflow run . -e train-action --env-manager local",
}


def free_port() -> int:
    """Return a loopback port that is not in use."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


@contextmanager
def ray_head() -> Iterator[None]:
    """Run a Ray head on loopback.

    A temporary home folder keeps its token apart, and the file in it stops Ray from querying any cloud.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        dashboard, private = free_port(), {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
        ports = f"--port={free_port()}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={free_port()}"
        with patch.dict(os.environ, private, HOME=home, RAY_API_SERVER_ADDRESS=f"http://127.0.0.1:{dashboard}"):
            run("ray", "get-auth-token", "--generate")
            start = "ray", "start", "--head", "--block", "--disable-usage-stats", f"--temp-dir={home}", *ports
            with subprocess.Popen(start, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as head:
                try:
                    next(line for line in head.stdout if "Ray runtime started" in line)
                    yield
                finally:
                    head.terminate()
                    head.communicate()


def main() -> None:
    seconds = {}

    def time(name: str, *command: str) -> None:
        seconds[name] = round(measure_command(*command).wall_seconds, 1)
        print(f"{name}: {seconds[name]} s", file=sys.stderr)

    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        time("init", "actorlab", "init", ".", "--recipe", "sample")
        generate_sample(Path("data"))
        write_params(Path("params.yaml"), SHORT_TRAINING)
        run("dvc", "add", "data")
        for name, command in COMMANDS.items():
            time(name, *command.split())
        time("predict by Python", sys.executable, "-c", f"import actorlab; actorlab.load({MODEL!r}).predict({VIDEO!r})")
        with ray_head():
            time("train-action by ray job submit", "ray", "job", "submit", "flows/train_action.py")
    print(json.dumps({"name": "commands", "ratio": None, "cpu": cpu_name(), "seconds": seconds}))


if __name__ == "__main__":
    main()
