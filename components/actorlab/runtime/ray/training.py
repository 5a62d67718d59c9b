"""Running the training loop on Ray's workers."""

import gc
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

from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath, fresh_copy
from actorlab.runtime.ray.cluster import get_result, pinned_to_node, ray_cluster
from actorlab.runtime.ray.executor import start_prefetch
from actorlab.runtime.ray.metrics_queue import relay
from actorlab.runtime.ray.resources import Resources, allocate_trainings, node_resources, require_resources
from actorlab.training.micro_batch import OUT_OF_MEMORY_MESSAGE, is_out_of_memory
from actorlab.training.sampling import Sampler
from actorlab.training.settings import TrainSettings, checkpointed_step
from actorlab.training.task import Reporter, TrainTask

MAX_RESTARTS = 3  # from one checkpoint; a fault that comes back more often is no accident

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSpec:
    """`reporter` and `finish` are called in this process, so workers need no MLflow."""

    name: str
    task: TrainTask[Any]
    settings: TrainSettings
    seed: int
    checkpoints: StoragePath
    reporter: Reporter
    finish: Callable[[Path], None]  # takes the best model's folder

    def end_with(self, best: StoragePath) -> None:
        with fresh_copy(best) as folder:
            self.finish(folder)


def train_on_cluster(trainings: Sequence[TrainingSpec]) -> None:
    """Side by side, as far as there is room. One that fails does not stop the others."""
    # Ray counts the GPUs that the driver lists, and torch may be unable to use them.
    with ray_cluster(gpus=torch.cuda.is_available()) as private, ExitStack() as relays:
        nodes = node_resources()
        at_once, shares = allocate_trainings(nodes, [training.settings for training in trainings])
        jobs = [_job(training, share, private, relays) for training, share in zip(trainings, shares, strict=True)]
        with require_resources(max(shares)):
            if len(jobs) == 1:  # with no process in between, which would take seconds to start
                trainings[0].end_with(train_with_restarts(jobs[0]))
            else:
                _fit_together(list(zip(trainings, jobs, strict=True)), at_once)


@dataclass(frozen=True)
class TrainingJob:
    task: ray.ObjectRef
    settings: TrainSettings
    seed: int
    checkpoints: StoragePath
    share: Resources
    private: bool
    reporter: Reporter  # it is pickled to the workers
    until: int | None = None
    restarts: tuple[int, ...] = ()  # the step from which each went on
    halvings: int = 0  # of the micro-batch: one for each time that memory ran out

    @property
    def is_alone(self) -> bool:
        """One worker on this machine needs no controller, and Ray Train's six processes start later than it."""
        return self.private and self.share.workers == 1


def _job(training: TrainingSpec, share: Resources, private: bool, relays: ExitStack) -> TrainingJob:
    name, settings = training.name, training.settings
    log.info("Training %s on %s.", name, share)
    if settings.warmup_steps >= settings.steps:
        log.warning("warmup_steps is not below steps, so the rate of %s never reaches its `lr`.", name)
    reporter = relays.enter_context(relay(training.reporter, name, settings.steps))
    return TrainingJob(ray.put(training.task), settings, training.seed, training.checkpoints, share, private, reporter)


def _fit_together(waiting: list[tuple[TrainingSpec, TrainingJob]], at_once: int) -> None:
    fit_remotely: Any = ray.remote(max_retries=0, **pinned_to_node())(train_with_restarts)
    running: dict[
        ray.ObjectRef, tuple[TrainingSpec, TrainingJob | None]
    ] = {}  # with its job, if nothing would restart that
    failures: dict[str, Exception] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                training, job = waiting.pop(0)
                if job.is_alone:  # a process to watch over it can wait until it is lost
                    running[_start_alone(job)] = training, job
                else:
                    running[fit_remotely.remote(job)] = training, None
            (done,), _ = ray.wait(list(running))
            training, unwatched = running.pop(done)
            try:
                training.end_with(get_result(done))
            except (UserError, ray.exceptions.RayError, OSError) as error:
                if unwatched and isinstance(error, ray.exceptions.RayError):
                    running[fit_remotely.remote(_restarted(unwatched, error))] = training, None
                else:
                    failures[training.name] = getattr(error, "cause", error)
                    log.error("%s failed: %s", training.name, failures[training.name])
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)
    for failure in failures.values():
        if not isinstance(failure, UserError):
            raise failure
    if failures:
        raise UserError("\n".join(f"{name}: {failure}" for name, failure in failures.items()))


def train_with_restarts(job: TrainingJob, attempt: Callable[[TrainingJob], StoragePath] | None = None) -> StoragePath:
    """Workers that are lost, or run out of memory, start again from the latest checkpoint.

    Ray Train's own retries would also repeat a user's mistake, and reuse a rendezvous file that is spent.
    """
    while True:
        try:
            return (attempt or _fit_once)(job)
        except (ray.exceptions.RayError, MemoryError) as error:
            job = _restarted(job, error)


def _restarted(job: TrainingJob, error: Exception) -> TrainingJob:
    """The job's next attempt, if it may have one."""
    step = checkpointed_step(job.checkpoints)
    if isinstance(error, MemoryError | ray.exceptions.OutOfMemoryError):
        if 2**job.halvings >= job.settings.batch:  # its micro-batch was one sample already
            raise UserError(OUT_OF_MEMORY_MESSAGE) from None
        log.warning("A worker ran out of memory. Going on from step %d, with half of the micro-batch.", step)
        job = replace(job, halvings=job.halvings + 1)
    elif job.restarts.count(step) < MAX_RESTARTS:
        log.warning("%s\nStarting the workers again, from step %d.", str(error).strip(), step)
        job = replace(job, restarts=(*job.restarts, step))
    else:
        raise error
    job.reporter.report(step, {"train/restarts": len(job.restarts) + job.halvings})
    return job


def _fit_once(job: TrainingJob) -> StoragePath:
    return get_result(_start_alone(job)) if job.is_alone else _fit_group(job)


def _start_alone(job: TrainingJob) -> ray.ObjectRef:
    task = ray.remote(num_cpus=job.share.cores, num_gpus=int(job.share.gpu), max_retries=0, max_calls=1)(fit_here)
    return task.remote(job)


def _fit_group(job: TrainingJob) -> StoragePath:
    from actorlab.runtime.ray.worker_group import run_worker_group  # here, as Ray Train is slow to import

    return run_worker_group(_work, {"job": job}, job.share, job.private)


def fit_here(job: TrainingJob) -> StoragePath:
    """With this process as the only worker. It must be one of Ray's, as it is left in that role."""
    if dist.is_initialized():
        gc.collect()  # DeepSpeed's engine is full of cycles, so an earlier attempt's may still hold its memory
    else:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        dist.init_process_group("nccl" if job.share.gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    return _work({"job": job})


def _work(config: dict[str, TrainingJob]) -> StoragePath:
    from actorlab.training.loop import train  # here, so that only workers wait for DeepSpeed

    job = config["job"]
    torch.set_num_threads(max(1, job.share.cores))
    task, fetching = ray.get(job.task), None
    if os.environ["LOCAL_RANK"] == "0" and not isinstance(job.checkpoints, Path):  # every node needs every video
        sampler = Sampler(task.pool, job.settings.batch, job.settings.batch, 1, job.seed)
        fetching = start_prefetch(task.files_needed(sampler.epoch_from(checkpointed_step(job.checkpoints))))
    try:
        return train(task, job.settings, job.seed, job.checkpoints, job.reporter, job.until, job.halvings)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from None
        if isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise UserError(f"The backbone cannot be compiled here. Set `train.compile` to false. {error}") from error
        raise
    finally:
        if fetching:
            ray.cancel(fetching)
