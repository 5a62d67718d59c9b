"""Running a sweep's trials on the cluster. Each job trains one trial up to its next rung, and scores it there.

`actorlab.tuning` chooses the trials, and its `TrialStore` is all that an interrupted sweep needs to resume.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import ray
from ray.exceptions import RayError

from actorlab.core.paths import StoragePath, fresh_copy, remove_tree, staged_write
from actorlab.runtime.ray.cluster import get_result, has_gpus, pinned_to_node, ray_cluster
from actorlab.runtime.ray.executor import ActorWorker, RayExecutor, TaskWorker, use_cores
from actorlab.runtime.ray.metrics_queue import MetricsQueue
from actorlab.runtime.ray.resources import Resources, allocate_trainings, node_resources, require_resources
from actorlab.runtime.ray.training import MAX_RESTARTS, TrainingJob, train_in_this_worker, train_with_restarts
from actorlab.training.settings import TrainSettings
from actorlab.training.task import TrainTask
from actorlab.tuning.search import next_trial
from actorlab.tuning.settings import FULL_PROGRESS, SearchPoint, SweepSettings
from actorlab.tuning.trial_store import RungResult, Trial, TrialStore

METRICS_SECONDS = 2  # the longest that a trial's metrics wait to be logged

log = logging.getLogger(__name__)


class SweepTarget(Protocol):
    """What a sweep trains. It is pickled to the trials."""

    def task(self, point: SearchPoint) -> tuple[TrainTask[Any], TrainSettings, int]:
        """Return the task at one point of the search space, with its training settings and its seed."""

    def evaluate_trial(self, point: SearchPoint, weights: Path, model: Path) -> tuple[float, float]:
        """Make the folder `model` from what a training saved. Return its score, and its cost in GFLOPs."""


class SweepCallback(Protocol):
    """Follows a sweep, in the process that runs it."""

    def on_trial_update(self, trial: Trial) -> None:
        """Note that a trial has started, been scored or failed."""

    def on_trial_metrics(self, trial: Trial, step: int, metrics: dict[str, float]) -> None:
        """Note the training metrics of one of a trial's steps."""


def run_sweep(
    target: SweepTarget,
    settings: SweepSettings,
    training: TrainSettings,
    seed: int,
    store: TrialStore,
    checkpoints: StoragePath,
    callback: SweepCallback,
) -> None:
    """Run the trials that `store` lacks, and record each in it. `training` says how many workers a trial has."""
    to_resume = [trial for trial in store.trials.values() if not trial.has_result]

    def upcoming() -> Trial | None:
        return to_resume.pop(0) if to_resume else next_trial(settings, store.trials.values(), seed)

    def record(trial: Trial, **changes: object) -> None:
        callback.on_trial_update(store.record(trial, **changes))

    if not to_resume and upcoming() is None:
        return
    with ray_cluster(gpus=has_gpus()) as private:
        at_once, (resources, *_) = allocate_trainings(node_resources(), [training] * settings.max_trials)
        log.info("Running %d trials at a time, each on %s.", at_once, resources)
        queue = MetricsQueue()
        runner = ray.put(_TrialRunner(target, settings.rungs, resources, private, store.folder, checkpoints, queue))
        workers = [_trial_worker(runner, resources) for _ in range(at_once)]
        with require_resources(resources), RayExecutor(workers, _retry_trial) as executor:
            while True:
                while executor.unfinished < at_once and (trial := upcoming()):
                    record(trial, status="running", error=None)
                    executor.submit(store.trials[trial.number])
                if not executor.unfinished:
                    break
                outcome = None
                while outcome is None:
                    outcome = executor.wait(METRICS_SECONDS)
                    for number, step, metrics in queue.drain():
                        callback.on_trial_metrics(store.trials[number], step, metrics)
                trial, result, error = outcome
                if error:
                    record(trial, status="failed", error=str(error).strip())
                else:
                    finished = result.progress == FULL_PROGRESS
                    record(trial, readings=(*trial.readings, result), status="finished" if finished else "stopped")
                    remove_tree((checkpoints if finished else store.folder) / trial.name)


def _trial_worker(runner: ray.ObjectRef, resources: Resources) -> ActorWorker | TaskWorker:
    """A trial with one worker starts no process of its own. One with several only waits for Ray Train."""
    if resources.workers == 1 and resources.gpu:
        return ActorWorker(runner, resources)  # which serves the whole sweep, and frees the GPU when that ends
    options = resources.task_options() if resources.workers == 1 else pinned_to_node()
    task = ray.remote(max_retries=0, **options)(_TrialRunner.__call__)
    return TaskWorker(lambda trial: task.remote(runner, trial))


def _retry_trial(trial: Trial, error: RayError, failures: int) -> Trial:
    if failures > MAX_RESTARTS:
        raise error
    return trial


@dataclass(frozen=True)
class _TrialRunner:
    """Trains a trial from its checkpoint up to its next rung, and scores it."""

    target: SweepTarget
    rungs: list[int]
    resources: Resources
    private: bool
    models: StoragePath
    checkpoints: StoragePath
    queue: MetricsQueue

    def __call__(self, trial: Trial) -> RungResult:
        progress, is_only_worker = self.rungs[len(trial.readings)], self.resources.workers == 1
        # With several workers, this process holds no device, and borrows one of theirs between their runs.
        run = _run_here if is_only_worker else run_on_worker
        task, settings, seed = run(self.resources, self.target.task, trial.point)
        until, queue = math.ceil(settings.steps * progress / FULL_PROGRESS), replace(self.queue, sender=trial.number)
        checkpoints = self.checkpoints / trial.name
        job = TrainingJob(ray.put(task), settings, seed, checkpoints, self.resources, self.private, queue, until)
        weights = train_with_restarts(job, train_in_this_worker if is_only_worker else None)
        score, gflops = run(self.resources, self._evaluate, trial, weights)
        return RungResult(progress=progress, step=until, score=score, gflops=gflops)

    def _evaluate(self, trial: Trial, weights: StoragePath) -> tuple[float, float]:
        with fresh_copy(weights) as trained, staged_write(self.models / trial.name) as draft:
            return self.target.evaluate_trial(trial.point, trained, draft)


def run_on_worker[Result](resources: Resources, function: Callable[..., Result], *arguments: object) -> Result:
    """Call a function in a task that has one worker's cores and GPU, and return its result."""
    return get_result(ray.remote(**resources.task_options())(_run_here).remote(resources, function, *arguments))


def _run_here[Result](resources: Resources, function: Callable[..., Result], *arguments: object) -> Result:
    use_cores(resources.cores)
    return function(*arguments)
