"""Training samples per second on one GPU, loader included: our loop beside a plain eager one that reads JPEGs.

It needs neither Ray nor MLflow. Both sides have the same network, samples, precision and number of loader processes.
The detector has no peer. Without a GPU, the same code runs at a tiny size to show that it works, and `ratio` is null.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from actorlab.config.settings import Settings, settings_from
from actorlab.data.dataset import Dataset, Manifest, PreparedDataset
from actorlab.models.action.batches import ClipSample, CropInputs, KeyframeIndex, crop_params_for
from actorlab.models.action.task import ActionTask, TrainInputs
from actorlab.models.detection.task import DetectorTask
from actorlab.training.hardware import Hardware, to_device
from actorlab.training.loop import train
from actorlab.training.sampling import Sampler
from actorlab.training.settings import TrainSettings
from actorlab.training.task import TrainTask
from actorlab.video.clips import ClipSettings, to_pixel_boxes
from benchmarks.harness import cpu_name, require_close
from benchmarks.shapes import random_boxes
from benchmarks.videos import VideoCopies, benchmark_videos, read_crops

HAS_GPU = torch.cuda.is_available()
# Steps are timed in intervals. The first intervals also use up the batches that were prefetched during warm-up.
INTERVAL, INTERVALS, WARMUP_INTERVALS, REPEATS = (10, 10, 4, 3) if HAS_GPU else (1, 3, 1, 1)
BATCH, FRAMES, SIZE, PICTURE = (16, 32, 224, 800) if HAS_GPU else (2, 4, 32, 64)
SAMPLES = np.arange(BATCH) * 7  # the batch on which the two sides are compared
BACKBONES = {"i3d_nl": {"kind": "i3d", "non_local": True}, "slowfast": {"kind": "slowfast"}}
CLASSES = [f"action {number}" for number in range(80)]


@dataclass
class Stopwatch:
    """A reporter that records when each report arrives. The host has waited for the device before each one."""

    times: list[float] = field(default_factory=list)

    def report(self, step: int, metrics: dict[str, float]) -> None:
        """Record the time."""
        self.times.append(time.time())

    @property
    def span(self) -> tuple[float, float]:
        """The timed span. It omits the first intervals, which compile, and the last, which saves."""
        return self.times[WARMUP_INTERVALS - 1], self.times[INTERVALS - 2]

    def rate(self, batch: int) -> float:
        """Return the samples per second within the span."""
        return (INTERVALS - 1 - WARMUP_INTERVALS) * INTERVAL * batch / (self.span[1] - self.span[0])


@contextmanager
def utilisation() -> Iterator[list[tuple[float, float]]]:
    """Yield a list that is filled on exit with nvidia-smi's readings, as pairs of time and utilisation."""
    readings: list[tuple[float, float]] = []
    if not HAS_GPU:
        yield readings
        return
    query = ["--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    with tempfile.TemporaryFile() as log, subprocess.Popen(["nvidia-smi", card, *query], stdout=log) as watcher:
        try:
            yield readings
        finally:
            watcher.terminate()
        watcher.wait()
        log.seek(0)
        for stamp, busy in pd.read_csv(log, header=None).dropna().itertuples(index=False):
            readings.append((pd.Timestamp(stamp).to_pydatetime().timestamp(), busy / 100))


@dataclass(frozen=True)
class JpegReader:
    """Reads an action task's crops from JPEG frames, in place of the clip store."""

    keyframes: KeyframeIndex
    copies: VideoCopies
    clip: ClipSettings

    def read(self, samples: Sequence[ClipSample], cropper: object = None) -> CropInputs:
        """Return the samples' person crops, followed by their scene crops."""
        video, people, scenes = self.copies.stored, [], []
        for sample in samples:
            view, size = crop_params_for(self.keyframes, sample, self.clip), (video.width, video.height)
            numbers = video.timeline.frame_at(self.clip.times(self.keyframes.seconds[sample.keyframe]))
            rectangles = to_pixel_boxes(np.vstack([view.people, view.scene_box(*size)]), *size)
            *own, scene = read_crops(self.copies.frames, numbers, rectangles, sample.view.size, sample.view.flip)
            people, scenes = people + own, [*scenes, scene]
        return CropInputs(torch.from_numpy(np.stack(people + scenes)))


def ours(task: TrainTask, settings: TrainSettings) -> dict[str, float | None]:
    """Train with our loop, and return the samples per second and the GPU's idle share."""
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder, utilisation() as readings:
        train(task, settings, 0, Path(folder), stopwatch)
    busy = [share for moment, share in readings if stopwatch.span[0] <= moment <= stopwatch.span[1]]
    return {"rate": stopwatch.rate(settings.batch), "idle": 1 - statistics.mean(busy) if busy else None}


def eager_rate(task: ActionTask, settings: TrainSettings) -> float:
    """Train with a plain eager loop and a DataLoader, and return the samples per second."""
    hardware, stopwatch = Hardware.detect(), Stopwatch()
    sampler, network = Sampler(task.pool, BATCH, BATCH, 1, 0), task.build_model().to(hardware.device)
    optimizer = torch.optim.SGD(network.parameters(), settings.lr, momentum=0.9, nesterov=True, fused=True)
    torch.backends.cudnn.benchmark = True
    batches = DataLoader(
        range(settings.steps),
        batch_size=None,
        collate_fn=lambda step: task.load(sampler.global_batch(step), [0, step]),
        num_workers=hardware.loaders,
        pin_memory=HAS_GPU,
        multiprocessing_context="fork" if hardware.loaders else None,
    )
    for step, batch in enumerate(batches, 1):
        with hardware.autocast():
            loss = task.summed_loss(network, to_device(batch, hardware.device)) / BATCH
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % INTERVAL == 0:
            stopwatch.report(step, {"loss": loss.item()})
    return stopwatch.rate(BATCH)


def features_and_gradient(task: ActionTask, compiled: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the actors' features on a fixed batch, and the first layer's gradient."""
    hardware = Hardware.detect()
    network = task.build_model().to(hardware.device)
    if compiled:
        task.maybe_compile(network, hardware)
    hardware.seed(0)
    with hardware.autocast():
        logits, features = network(task.load(SAMPLES, [0]).inputs.to(hardware.device))
    return features.cpu(), torch.autograd.grad(logits.square().sum(), next(network.parameters()))[0].cpu()


def repeated_dataset(copies: VideoCopies) -> PreparedDataset:
    """Return a dataset of one video under several names, with random labels."""
    rng, names = np.random.default_rng(0), [f"copy-{number}" for number in range(50)]
    seconds = copies.stored.timeline.starts[FRAMES:-FRAMES:10]
    boxes = random_boxes(names, seconds, 2)
    boxes = boxes.assign(actions=[[name] for name in rng.choice(CLASSES, len(boxes)).tolist()], track=None)
    size = {"width": copies.stored.width, "height": copies.stored.height}
    table = pd.DataFrame({"video": names, "split": "train", "labelled": [CLASSES] * len(names), **size})
    table.loc[0, "split"] = "val"
    manifest = Manifest(sources=("made up",), classes=dict.fromkeys(CLASSES), multi_label=True)
    dataset = Dataset(manifest, table, boxes[["video", "seconds"]].drop_duplicates(ignore_index=True), boxes)
    return PreparedDataset(dataset, dict.fromkeys(names, copies.stored.entry))


def settings_for(copies: VideoCopies, backbone: dict[str, object]) -> Settings:
    """Return the settings of the timed trainings."""
    steps = INTERVAL * INTERVALS
    training = {"steps": steps, "log_every": INTERVAL, "validation_keyframes": 1, "optimizer": "sgd", "lr": 1e-5}
    rate = len(copies.stored.timeline.starts) / copies.stored.timeline.duration
    member = {"network": {"pretrained": False}, "pictures": {"short_sides": [PICTURE], "test_short_side": PICTURE}}
    tree = {
        "clip": {"frames": FRAMES, "stride": 2, "size": SIZE, "fps": rate},
        "action": {"backbone": backbone | {"pretrained": False}},
        "train": training | {"batch": BATCH, "compile": HAS_GPU},  # as a long training would be
        "detector": {"members": {"one": member | {"train": training | {"batch": 2}}}},
    }
    return settings_from(tree, ())


def measure_action(copies: VideoCopies, backbone: dict[str, object], scratch: Path) -> dict[str, object]:
    """Check that both loops compute the same on this backbone, and time them in turn."""
    settings, prepared, inputs = settings_for(copies, backbone), repeated_dataset(copies), TrainInputs(scratch, scratch)
    task = ActionTask(prepared, settings.model_card(prepared, inputs), settings.train, inputs, 0)
    for name, weight in task._first_weights.items():  # residual branches start at zero, which would hide their faults
        if weight.ndim == 5 and not weight.any():
            task._first_weights[name] = torch.randn_like(weight) * 0.2 / weight.shape[1] ** 0.5
    from_jpegs = copy(task)
    from_jpegs._reader = JpegReader(task._reader.keyframes, copies, settings.clip)
    require_close("pixels", *(one.load(SAMPLES, [0]).inputs.inputs.clips for one in (task, from_jpegs)), 0.1)
    features, gradient = features_and_gradient(task, compiled=True)
    plain_features, plain_gradient = features_and_gradient(task, compiled=False)
    error = require_close("features", features, plain_features, 0.05)
    require_close("gradients", gradient, plain_gradient, 0.2)
    pairs = [(ours(task, settings.train), eager_rate(from_jpegs, settings.train)) for _ in range(REPEATS)]
    ratios = [round(mine["rate"] / theirs, 2) for mine, theirs in pairs]
    return {
        "ours_per_second": round(statistics.median(mine["rate"] for mine, _ in pairs), 1),
        "peer_per_second": round(statistics.median(theirs for _, theirs in pairs), 1),
        "ratio": statistics.median(ratios),
        "ratio_min": min(ratios),
        "ratio_max": max(ratios),
        "idle": max(mine["idle"] for mine, _ in pairs) if HAS_GPU else None,
        "error": error,
    }


def main() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl" if HAS_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        video_name, source = benchmark_videos(scratch, 800 if HAS_GPU else 30).popitem()  # the real one, if it is there
        copies, figures = VideoCopies.of(source, scratch / "copies"), {}
        for name, backbone in BACKBONES.items():
            figures[name] = measure_action(copies, backbone, scratch)
            print(name, figures[name], file=sys.stderr)
        settings = settings_for(copies, {})
        member = settings.detector.members["one"]
        detector = ours(DetectorTask(member, repeated_dataset(copies), settings.store), member.train)
    dist.destroy_process_group()
    ratio = min(one["ratio"] for one in figures.values()) if HAS_GPU else None
    hardware = {"gpu": torch.cuda.get_device_name() if HAS_GPU else None, "cpu": cpu_name()}
    print(json.dumps({"name": "gpu", "ratio": ratio, **hardware, "video": video_name, **figures, "detector": detector}))


if __name__ == "__main__":
    main()
