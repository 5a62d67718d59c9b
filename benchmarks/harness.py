"""Shared benchmark code: installing a peer, timing both sides in turn, and measuring commands."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# Resolved at once, as benchmarks change their working folder.
REAL_DATA = Path(os.environ.get("ACTORLAB_TEST_DATA", "../shared"), "data").resolve()
PEERS = Path(__file__).with_name(".peers")
MMACTION2 = [
    *("mmaction2==1.2.0", "mmcv-lite==2.1.0", "mmengine==0.10.7"),
    *("addict", "importlib-metadata", "termcolor", "yapf", "zipp"),
]
PYTORCHVIDEO = ["pytorchvideo==0.1.5", "fvcore", "iopath", "portalocker", "tabulate", "termcolor", "yacs"]


def install_peer(name: str, packages: list[str]) -> Path:
    """Install the peer's packages in a folder of their own, and return it.

    The peer shares our torch, NumPy and OpenCV, to keep the comparison fair.
    """
    folder = PEERS / name
    if not (folder / "ready").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target"]
        subprocess.run([*install, str(folder), *packages], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    return folder


def add_peer_to_path(name: str, packages: list[str]) -> None:
    """Install the peer if needed, and make it importable."""
    sys.path.append(str(install_peer(name, packages)))


def time_against_peer(
    ours: Callable[[], object], peer: Callable[[], object], items: int, repeats: int = 7
) -> dict[str, float]:
    """Time both sides in turn. Return the milliseconds per item, and the median and range of the speed ratios."""
    pairs = [(_seconds(ours), _seconds(peer)) for _ in range(repeats)]
    ratios = [theirs / mine for mine, theirs in pairs]
    figures = {
        "ours_ms": statistics.median(mine for mine, _ in pairs) * 1000 / items,
        "peer_ms": statistics.median(theirs for _, theirs in pairs) * 1000 / items,
        "ratio": statistics.median(ratios),
        "ratio_min": min(ratios),
        "ratio_max": max(ratios),
    }
    return {name: round(value, 2) for name, value in figures.items()}


def print_result(name: str, peer: str, inputs: dict[str, dict], **facts: object) -> None:
    """Print the benchmark's last line, as JSON. Its `ratio` is that of the input on which we do worst."""
    for source, figures in inputs.items():
        print(source, *(f"{key}={value}" for key, value in figures.items()), file=sys.stderr)
    worst = min(figures["ratio"] for figures in inputs.values())
    print(json.dumps({"name": name, "ratio": worst, "peer": peer, "cpu": cpu_name(), **facts, **inputs}))


def require_close(what: str, ours: object, peers: object, tolerance: float) -> float:
    """Return the relative error between our result and the peer's, and exit if it exceeds the tolerance.

    The error must also be well below that between unrelated rows.
    """
    ours, peers = (np.asarray(one, float) for one in (ours, peers))
    error, unrelated = (np.linalg.norm(ours - one) / np.linalg.norm(peers) for one in (peers, np.roll(peers, 1, 0)))
    if not error <= (allowed := min(tolerance, unrelated / 2)):
        sys.exit(f"We and the peer give different {what}: they are {error:.2g} apart, and may be {allowed:.2g}.")
    return float(f"{error:.2g}")


def cpu_name() -> str:
    """Return the processor's model name."""
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@dataclass(frozen=True)
class CommandCost:
    """A command's output, and the time and memory that it used."""

    output: str
    wall_seconds: float
    cpu_seconds: float  # with its child processes
    peak_gb: float  # of its largest process


def run(*command: object) -> str:
    """Run a command and return its output. Exit with its error output if it fails."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def measure_command(*command: object) -> CommandCost:
    """Run a command as a user would, and measure it with its start-up."""
    # Through a small process of its own, because Linux starts a child's peak memory at its parent's.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    began = time.perf_counter()
    output, _, usage = run(sys.executable, "-c", measure, *command).strip().rpartition("\n")
    cpu, kibibytes = map(float, usage.split())
    return CommandCost(output, round(time.perf_counter() - began, 2), round(cpu, 2), round(kibibytes * 1024 / 1e9, 2))


def proposal_figures(*overrides: str) -> dict[str, dict]:
    """Run `actorlab propose` in the current workspace. Returns its figures for each member and for `fusion`."""
    page = measure_command("actorlab", "propose", *overrides).output.rpartition(": ")[2]
    metrics = json.loads(Path(page).with_name("metrics.json").read_text())
    return metrics["members"] | {"fusion": metrics}


def evaluation_figures(*overrides: str) -> dict:
    """Run `actorlab evaluate` in the current workspace, and return its `metrics.json`."""
    page = measure_command("actorlab", "evaluate", *overrides).output.rpartition(": ")[2]
    return json.loads(Path(page).with_name("metrics.json").read_text())


def real_data(name: str) -> Path:
    """Return the folder of a public dataset. Exit if it is not there."""
    if not (folder := REAL_DATA / name).is_dir():
        sys.exit(f"There is no {folder}. Set ACTORLAB_TEST_DATA to the folder of real data.")
    return folder
