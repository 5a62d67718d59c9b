"""What loader processes cost in memory and start-up time: ours beside torch's DataLoader with forked workers.

Each side trains the `finetune` recipe's ResNet-50 for four steps and validates twice, in a process of its own. The
clips are small, so that the figures are those of the processes and not of decoding.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from torch.utils.data import DataLoader

from actorlab.config.settings import RECIPES, load_settings
from actorlab.data.dataset import Dataset, PreparedDataset
from actorlab.data.sample import generate_sample
from actorlab.models.action.task import ActionTask, TrainInputs
from actorlab.training import loop
from actorlab.training.hardware import Hardware
from actorlab.video.clips import crop_in_process
from actorlab.video.store import StoreSettings, ingest
from benchmarks.harness import print_result, run

LOADERS, REPEATS = (2, 8), 3
SETTINGS = (
    *("action.backbone.pretrained=false", "clip={frames: 2, size: 32, flip: false}", "train.batch=4"),
    *("train.steps=20", "train.validate_every=2", "train.log_every=1"),
)


def forked(hardware: Hardware, load: Callable, keys: Iterable, clips_per_key: int = 1) -> Iterator:
    """Stand in for `Hardware.prefetch`, with torch's DataLoader and forked workers."""
    options = {"batch_size": None, "num_workers": hardware.loaders, "multiprocessing_context": "fork"}
    yield from DataLoader(list(keys), collate_fn=lambda key: load(key, crop_in_process), **options)


class LoaderCosts:
    """Measures the wait for the first batch, and the memory that the loader processes add."""

    def __init__(self, prefetch: Callable[..., Iterator]) -> None:
        self._prefetch, self.seconds, self.megabytes = prefetch, 0.0, 0.0

    def prefetch(self, *arguments: Any) -> Iterator:
        """Yield the wrapped function's batches, and time the first."""
        began, batches = time.perf_counter(), self._prefetch(*arguments)
        first = next(batches)
        self.seconds += time.perf_counter() - began
        yield first
        self.report()
        yield from batches

    def report(self, *_: object) -> None:
        """Sample the memory of the child processes. A shared page counts once, and mapped files are left out."""
        me = psutil.Process()
        process_tree = sum(
            _bytes(one, "smaps_rollup", "Pss_Anon", "Pss_Shmem") for one in (me, *me.children(recursive=True))
        )
        self.megabytes = max(self.megabytes, (process_tree - _bytes(me, "status", "RssAnon", "RssShmem")) / 1e6)


def _bytes(process: psutil.Process, file: str, *names: str) -> int:
    lines = (line.split() for line in Path(f"/proc/{process.pid}/{file}").read_text().splitlines())
    return 1024 * sum(int(words[1]) for words in lines if words[0].rstrip(":") in names)


def measure(side: str, loaders: int, folder: Path) -> dict[str, float]:
    """Train in this process with one side's loaders, and return their costs."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dataset = Dataset.load(folder)
    dataset.videos["split"] = ["train", "val"] * (len(dataset.videos) // 2)
    prepared = PreparedDataset(dataset, {video: folder / "store" / video for video in dataset.videos.video})
    settings = load_settings(RECIPES / "finetune.yaml", [*SETTINGS, f"train.loaders={loaders}"])
    inputs = TrainInputs(folder, folder)
    task = ActionTask(prepared, settings.model_card(prepared, inputs), settings.train, inputs, 0)
    costs = LoaderCosts(Hardware.prefetch if side == "ours" else forked)
    Hardware.prefetch = lambda *arguments: costs.prefetch(*arguments)
    if side == "forked":
        loop.get_cropper = lambda loaders: None
    with tempfile.TemporaryDirectory() as checkpoints:
        loop.train(task, settings.train, 0, Path(checkpoints), costs, until=4)
    return {"seconds": costs.seconds, "megabytes": costs.megabytes}


def compare(loaders: int, folder: Path) -> dict[str, float]:
    """Run both sides in turn, each in a new process, and return the medians."""
    runs: dict[str, list[dict[str, float]]] = {"ours": [], "forked": []}
    for side in [*runs] * REPEATS:
        printed = run(sys.executable, "-m", "benchmarks.loaders", side, loaders, folder)
        runs[side].append(json.loads(printed.splitlines()[-1]))
    figures = {
        f"{side}_{cost}": round(statistics.median(one[cost] for one in runs[side]), 2)
        for cost in ("seconds", "megabytes")
        for side in runs
    }
    ratio = min(figures[f"forked_{cost}"] / figures[f"ours_{cost}"] for cost in ("seconds", "megabytes"))
    return figures | {"ratio": round(ratio, 2)}


def main() -> None:
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))))
        return
    with tempfile.TemporaryDirectory() as scratch:
        generate_sample(folder := Path(scratch), train_videos=10, test_videos=2)
        for video, media in Dataset.load(folder).media(folder).items():
            ingest(media, folder / "store" / video, StoreSettings())
        print_result("loaders", "forked DataLoader", {f"{count} loaders": compare(count, folder) for count in LOADERS})


if __name__ == "__main__":
    main()
