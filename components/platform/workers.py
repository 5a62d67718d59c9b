"""Running the training loop on Ray Train's workers."""

import logging
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer
from ray.util.queue import Queue

from actorlab.components.errors import UserError
from actorlab.components.platform.cluster import ray_cluster
from actorlab.components.platform.rendezvous import FileRendezvous
from actorlab.components.progress import progress_bar
from actorlab.components.training.settings import TrainSettings
from actorlab.components.training.task import Reporter, Task

log = logging.getLogger(__name__)


def train_on_cluster(task: Task[Any], settings: TrainSettings, seed: int, folder: Path, reporter: Reporter) -> Path:
    """Returns the best model's folder. `reporter` is called in this process, so workers need no MLflow."""
    # Ray Train polls its workers every 2 s by default, and waits that long between its own steps.
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    if settings.warmup_steps >= settings.steps:
        log.warning("train.warmup_steps is not below train.steps, so the rate never reaches train.lr.")
    if any(folder.glob("state-*")):
        log.info("Going on from the checkpoint in %s.", folder)
    # Ray counts the GPUs that the driver lists, and torch may be unable to use them.
    with ray_cluster(gpus=torch.cuda.is_available()) as private, tempfile.TemporaryDirectory() as ray_files:
        scaling = _scaling(settings)
        by_file = FileRendezvous("nccl" if scaling.use_gpu else "gloo", Path(ray_files, "rendezvous").as_uri())
        with _relay(reporter, settings.steps) as queue:
            trainer = TorchTrainer(
                _work,  # type: ignore[arg-type]  # Ray's hints are those of its first Train API
                train_loop_config={"job": _Job(ray.put(task), settings, seed, folder, queue)},
                scaling_config=scaling,
                torch_config=by_file if private else None,
                # A fresh place, or Ray would resume whichever run last had this name.
                run_config=ray.train.RunConfig(name="actorlab", storage_path=ray_files),
            )
            try:
                return trainer.fit().return_value  # type: ignore[attr-defined]
            except ray.train.WorkerGroupError as error:
                for failure in error.worker_failures.values():
                    if isinstance(failure, UserError):
                        raise UserError(str(failure)) from None
                raise


@dataclass(frozen=True)
class _Job:
    task: ray.ObjectRef
    settings: TrainSettings
    seed: int
    folder: Path
    queue: Queue

    def report(self, step: int, metrics: dict[str, float]) -> None:
        self.queue.put((step, metrics))


def _work(config: dict[str, _Job]) -> Path:
    from actorlab.components.training.loop import train  # here, so that only workers wait for DeepSpeed

    job = config["job"]
    torch.set_num_threads(max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))))
    try:
        return train(ray.get(job.task), job.settings, job.seed, job.folder, job)
    except torch.OutOfMemoryError as error:
        raise UserError("The GPU ran out of memory. Lower train.micro_batch; the checkpoints still fit.") from error


def _scaling(settings: TrainSettings) -> ray.train.ScalingConfig:
    """A worker for each GPU, or CPU workers, with the cores of each machine shared out among them."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    workers = settings.workers or min(max(gpus, 1), settings.batch)
    if gpus:
        room, cores = gpus, min(node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU"))
    else:
        sizes = [int(node.get("CPU", 0)) for node in nodes]
        room = sum(sizes)
        cores = max((n for n in range(1, max(sizes) + 1) if sum(size // n for size in sizes) >= workers), default=0)
    if workers > room:
        raise UserError(f"train.workers is {workers}, but the cluster has {room} {'GPUs' if gpus else 'cores'}.")
    log.info("Training on %d x %s.", workers, "GPU" if gpus else f"{cores} cores")
    return ray.train.ScalingConfig(num_workers=workers, use_gpu=bool(gpus), resources_per_worker={"CPU": cores})


@contextmanager
def _relay(reporter: Reporter, steps: int) -> Iterator[Queue]:
    """A queue whose reports reach `reporter` and a progress bar."""
    queue = Queue(actor_options={"num_cpus": 0})

    def pass_on() -> None:
        shown: dict[str, str] = {}
        unsent: list[tuple[int, dict[str, float]]] = []
        with progress_bar("Training", steps, "step") as bar:
            for step, metrics in iter(queue.get, None):
                shown |= {key[6:]: f"{metrics[key]:.3f}" for key in ("train/loss", "train/val_map") if key in metrics}
                bar.set_postfix(shown, refresh=False)
                bar.update(step - bar.n)
                unsent.append((step, metrics))
                _send(unsent, reporter)

    with ThreadPoolExecutor(1) as thread:
        passing = thread.submit(pass_on)
        try:
            yield queue
        finally:
            queue.put(None)
    passing.result()


def _send(unsent: list[tuple[int, dict[str, float]]], reporter: Reporter) -> None:
    """What cannot be logged now is tried again with the next report: curves are not worth a training."""
    try:
        while unsent:
            reporter.report(*unsent[0])
            unsent.pop(0)
    except Exception as error:
        log.warning("%d reports are not logged yet: %s", len(unsent), error)
