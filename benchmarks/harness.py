"""What every benchmark shares: a peer's own folder of packages, and alternating repeats."""

import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

PEERS = Path(__file__).with_name(".peers")


def use_peer(name: str, packages: list[str]) -> None:
    """Install a peer apart from our environment. It shares our torch, NumPy and OpenCV, which keeps the race even."""
    folder = PEERS / name
    if not (folder / "ready").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target"]
        subprocess.run([*install, str(folder), *packages], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    sys.path.append(str(folder))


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


def processor() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
