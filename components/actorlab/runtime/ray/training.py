"""Running trainings on Ray's workers, and restarting them from their checkpoints.

Ray Train starts a training's workers, except for a lone worker on a private cluster. That one is a plain task, which
needs no controller and starts sooner. On a GPU its process ends with the training. On the CPU it stays, so that the
next training or trial need not import torch and DeepSpeed again.
"""

import gc
import importlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.exceptions import OutOfMemoryError, RayError

from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath, fresh_copy
from actorlab.runtime.ray.cluster import (
    LOOPBACK_COLLECTIVES,
    get_result,
    has_cluster,
    has_gpus,
    pinned_to_node,
    ray_cluster,
)
from actorlab.runtime.ray.executor import RayExecutor, TaskWorker, start_prefetch, use_cores
from actorlab.runtime.ray.metrics_queue import forward_metrics
from actorlab.runtime.ray.resources import Resources, allocate_trainings, node_resources, require_resources
from actorlab.training.micro_batch import OUT_OF_MEMORY_MESSAGE, is_out_of_memory
from actorlab.training.sampling import Sampler
from actorlab.training.settings import TrainSettings, checkpointed_step
from actorlab.training.task import Reporter, TrainTask

MAX_RESTARTS = 3  # from one checkpoint; a fault that comes back more often is no accident

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSpec:
    """A training to run. `reporter` and `finish` are called in this process, so workers need no MLflow."""

    name: str
    task: TrainTask[Any]
    settings: TrainSettings
    seed: int
    checkpoints: StoragePath
    reporter: Reporter
    finish: Callable[[Path], None]  # takes the best model's folder


@dataclass(frozen=True)
class TrainingJob:
    """One attempt at a training, as it is pickled to the workers."""

    task: ray.ObjectRef
    settings: TrainSettings
    seed: int
    checkpoints: StoragePath
    resources: Resources
    private: bool  # whether the cluster is a private one
    reporter: Reporter
    until: int | None = None  # the step at which to pause
    restarts: tuple[int, ...] = ()  # the step from which each earlier restart resumed
    halvings: int = 0  # of the micro-batch: one for each time that memory ran out

    @property
    def is_plain_task(self) -> bool:
        """Whether it runs without Ray Train."""
        return self.private and self.resources.workers == 1


def train_on_cluster(trainings: Sequence[TrainingSpec]) -> None:
    """Run trainings side by side, as far as there is room. One that fails does not stop the others."""
    with ray_cluster(gpus=has_gpus()) as private, ExitStack() as queues:
        at_once, allocations = allocate_trainings(node_resources(), [spec.settings for spec in trainings])
        jobs = []
        for spec, resources in zip(trainings, allocations, strict=True):
            log.info("Training %s on %s.", spec.name, resources)
            if spec.settings.warmup_steps >= spec.settings.steps:
                log.warning("warmup_steps is not below steps, so %s never reaches its learning rate `lr`.", spec.name)
            queue = queues.enter_context(forward_metrics(spec.reporter, spec.name, spec.settings.steps))
            task = ray.put(spec.task)
            jobs.append(TrainingJob(task, spec.settings, spec.seed, spec.checkpoints, resources, private, queue))
        with require_resources(max(allocations)):
            if len(jobs) == 1:  # this process can wait for Ray Train itself, and need not start one to do so
                _finish(trainings[0], train_with_restarts(jobs[0]))
            else:
                _train_side_by_side(trainings, jobs, at_once)


def preload_training_workers(count: int) -> None:
    """Start the cluster, and let this many workers import their libraries while the caller does other work.

    Call it inside `keep_cluster`, once a training is sure to follow. It does nothing on GPUs or on a named cluster,
    where every training starts its own processes.
    """
    if count and not has_cluster() and not has_gpus():
        with ray_cluster():
            for _ in range(min(count, int(ray.cluster_resources()["CPU"]))):
                ray.remote(_import_libraries).remote()


def _import_libraries() -> None:
    for module in ("actorlab.training.loop", "actorlab.models.action.task", "actorlab.models.detection.task", "timm"):
        importlib.import_module(module)


def _train_side_by_side(trainings: Sequence[TrainingSpec], jobs: list[TrainingJob], at_once: int) -> None:
    # Ray Train blocks its caller, so each group of workers gets a process that waits for it and restarts it.
    supervise: Any = ray.remote(max_retries=0, **pinned_to_node())(train_with_restarts)

    def launch(job: TrainingJob) -> ray.ObjectRef:
        return _launch_plain_task(job) if job.is_plain_task else supervise.remote(job)

    def retry(job: TrainingJob, error: RayError, failures: int) -> TrainingJob:
        if not job.is_plain_task:
            raise error
        return _next_attempt(job, error)

    specs = {job.task: spec for job, spec in zip(jobs, trainings, strict=True)}
    errors: dict[str, Exception] = {}
    with RayExecutor([TaskWorker(launch) for _ in range(at_once)], retry) as executor:
        for outcome in executor.run(jobs):
            spec = specs[outcome.job.task]
            try:
                _finish(spec, outcome.get())
            except (UserError, RayError, OSError) as error:
                errors[spec.name] = getattr(error, "cause", error)
                log.error("%s failed: %s", spec.name, errors[spec.name])
    for failure in errors.values():
        if not isinstance(failure, UserError):
            raise failure
    if errors:
        raise UserError("\n".join(f"{name}: {failure}" for name, failure in errors.items()))


def _finish(spec: TrainingSpec, best_model: StoragePath) -> None:
    with fresh_copy(best_model) as folder:
        spec.finish(folder)


def train_with_restarts(job: TrainingJob, attempt: Callable[[TrainingJob], StoragePath] | None = None) -> StoragePath:
    """Train, and return the model's folder. Workers that are lost or run out of memory resume from the checkpoint.

    Ray Train's own retries would also repeat a user's mistake, and reuse a rendezvous file that is spent.
    """
    while True:
        try:
            return (attempt or _train_on_workers)(job)
        except (RayError, MemoryError) as error:
            job = _next_attempt(job, error)


def _next_attempt(job: TrainingJob, error: Exception) -> TrainingJob:
    """Raises if the job has had all of its attempts."""
    step = checkpointed_step(job.checkpoints)
    if isinstance(error, MemoryError | OutOfMemoryError):
        if 2**job.halvings >= job.settings.batch:  # its micro-batch was one sample already
            raise UserError(OUT_OF_MEMORY_MESSAGE) from None
        log.warning("A worker ran out of memory. Resuming from step %d, with half of the micro-batch.", step)
        job = replace(job, halvings=job.halvings + 1)
    elif job.restarts.count(step) < MAX_RESTARTS:
        log.warning("%s\nStarting the workers again, from step %d.", str(error).strip(), step)
        job = replace(job, restarts=(*job.restarts, step))
    else:
        raise error
    job.reporter.report(step, {"train/restarts": len(job.restarts) + job.halvings})
    return job


def _train_on_workers(job: TrainingJob) -> StoragePath:
    if job.is_plain_task:
        return get_result(_launch_plain_task(job))
    from actorlab.runtime.ray.worker_group import run_worker_group  # here, as Ray Train is slow to import

    return run_worker_group(_worker_main, {"job": job}, job.resources, job.private)


def _launch_plain_task(job: TrainingJob) -> ray.ObjectRef:
    return ray.remote(max_retries=0, **job.resources.task_options())(train_in_this_worker).remote(job)


def train_in_this_worker(job: TrainingJob) -> StoragePath:
    """Train with this process as the only worker. It must be one of Ray's, as it keeps its process group."""
    if not dist.is_initialized():
        os.environ.update(LOOPBACK_COLLECTIVES, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group("nccl" if job.resources.gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
        if job.private and not job.resources.gpu:
            # Each collection below would spend half a second on the libraries' objects, which short trials feel.
            # Triton warns of frozen objects at exit, but a private worker's output goes only to its log.
            importlib.import_module("actorlab.training.loop")
            gc.freeze()
    # DeepSpeed's engine is full of cycles, which hold the model's memory. One that failed is only collected here.
    gc.collect()
    model = _worker_main({"job": job})
    gc.collect()
    return model


def _worker_main(config: dict[str, TrainingJob]) -> StoragePath:
    from actorlab.training.loop import train  # here, so that only workers wait for DeepSpeed

    job = config["job"]
    use_cores(job.resources.cores)
    task, prefetch = ray.get(job.task), None
    if os.environ["LOCAL_RANK"] == "0" and not isinstance(job.checkpoints, Path):  # every node needs every video
        sampler = Sampler(task.pool, job.settings.batch, job.settings.batch, 1, job.seed)
        prefetch = start_prefetch(task.files_needed(sampler.epoch_from(checkpointed_step(job.checkpoints))))
    try:
        return train(task, job.settings, job.seed, job.checkpoints, job.reporter, job.until, job.halvings)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from None
        if isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise UserError(f"The backbone cannot be compiled here. Set `train.compile` to false. {error}") from error
        raise
    finally:
        if prefetch:
            ray.cancel(prefetch)
