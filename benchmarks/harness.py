"""What every benchmark shares: a peer's own folder of packages, and alternating repeats."""

import json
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

PEERS = Path(__file__).with_name(".peers")
MMACTION2 = [
    *("mmaction2==1.2.0", "mmcv-lite==2.1.0", "mmengine==0.10.7"),
    *("addict", "importlib-metadata", "termcolor", "yapf", "zipp"),
]
PYTORCHVIDEO = ["pytorchvideo==0.1.5", "fvcore", "iopath", "portalocker", "tabulate", "termcolor", "yacs"]


def use_peer(name: str, packages: list[str]) -> Path:
    """Install the peer apart from our environment. It shares our torch, NumPy and OpenCV, to keep the race even."""
    folder = PEERS / name
    if not (folder / "ready").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target"]
        subprocess.run([*install, str(folder), *packages], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    return folder


def import_peer(name: str, packages: list[str]) -> None:
    sys.path.append(str(use_peer(name, packages)))


def race(ours: Callable[[], object], peer: Callable[[], object], items: int, repeats: int = 7) -> dict[str, float]:
    """Milliseconds for each item, and the median and range of the repeats' ratios."""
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


def conclude(name: str, peer: str, inputs: dict[str, dict], **facts: object) -> None:
    """The last line. Its `ratio` is that of the input on which we do worst."""
    for source, figures in inputs.items():
        print(source, *(f"{key}={value}" for key, value in figures.items()), file=sys.stderr)
    worst = min(figures["ratio"] for figures in inputs.values())
    print(json.dumps({"name": name, "ratio": worst, "peer": peer, "cpu": processor(), **facts, **inputs}))


def require_same(what: str, ours: object, peers: object, tolerance: float) -> float:
    """The norm of their difference over the peer's. It must also be well below that between unrelated rows."""
    ours, peers = (np.asarray(one, float) for one in (ours, peers))
    error, unrelated = (np.linalg.norm(ours - one) / np.linalg.norm(peers) for one in (peers, np.roll(peers, 1, 0)))
    if not error <= (allowed := min(tolerance, unrelated / 2)):
        sys.exit(f"We and the peer give different {what}: they are {error:.2g} apart, and may be {allowed:.2g}.")
    return float(f"{error:.2g}")


def processor() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@dataclass(frozen=True)
class Cost:
    output: str
    wall_seconds: float
    cpu_seconds: float  # with its child processes
    peak_gb: float  # of its largest process


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def cost_of(*command: object) -> Cost:
    """Run a command as a user would, start-up included."""
    # Through a small process of its own, because Linux starts a child's peak memory at its parent's.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    began = time.perf_counter()
    output, _, usage = run(sys.executable, "-c", measure, *command).strip().rpartition("\n")
    cpu, kibibytes = map(float, usage.split())
    return Cost(output, round(time.perf_counter() - began, 2), round(cpu, 2), round(kibibytes * 1024 / 1e9, 2))


def proposal_figures(*overrides: str) -> dict[str, dict]:
    """Run `actorlab propose` in the current workspace. Returns its figures for each member and for `fusion`."""
    page = cost_of("actorlab", "propose", *overrides).output.rpartition(": ")[2]
    metrics = json.loads(Path(page).with_name("metrics.json").read_text())
    return metrics["members"] | {"fusion": metrics}
