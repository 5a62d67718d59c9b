"""Running a sweep on Ray Tune. Each of Tune's trials trains one of ours up to its next rung, and scores it there.

`actorlab.tuning` chooses the trials. An interrupted sweep resumes from its `TrialStore`, not from Tune's pickled state.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.search import Searcher

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath, fresh_copy, remove_tree, staged_write
from actorlab.runtime.ray.cluster import get_result, has_gpus, ray_cluster, temporary_environment
from actorlab.runtime.ray.executor import use_cores
from actorlab.runtime.ray.metrics_queue import MetricsQueue
from actorlab.runtime.ray.resources import Resources, allocate_trainings, node_resources, require_resources
from actorlab.runtime.ray.training import MAX_RESTARTS, TrainingJob, train_in_this_worker, train_with_restarts
from actorlab.training.settings import TrainSettings
from actorlab.training.task import TrainTask
from actorlab.tuning.search import next_trial
from actorlab.tuning.settings import FULL_PROGRESS, SearchPoint, SweepSettings
from actorlab.tuning.trial_store import RungResult, Trial, TrialStore

TUNE_OPTIONS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would let an interrupted sweep end as if it were complete
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a failed trial has no score
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # which prints whatever `verbose` says
}
USER_ERROR = "user_error"  # in the result of a trial that its settings made fail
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

    if not to_resume and upcoming() is None:
        return
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # the callback reports a failed trial
    with ray_cluster(gpus=has_gpus()) as private, temporary_environment(TUNE_OPTIONS), scratch_folder() as tune_files:
        at_once, (resources, *_) = allocate_trainings(node_resources(), [training] * settings.max_trials)
        log.info("Running %d trials at a time, each on %s.", at_once, resources)
        runner = _TrialRunner(target, settings.rungs, resources, private, store.folder, checkpoints, MetricsQueue())
        recorder = _Recorder(store, runner, callback)
        # Tune must reserve something for a trial, and Ray Train reserves a group of workers by itself.
        reserved = {"CPU": resources.cores, "GPU": int(resources.gpu)} if resources.workers == 1 else {"memory": 1}
        tuner = tune.Tuner(
            tune.with_resources(tune.with_parameters(_Trainable, runner=runner), {**reserved}),
            tune_config=tune.TuneConfig(
                search_alg=_Search(upcoming, recorder), num_samples=-1, max_concurrent_trials=at_once, reuse_actors=True
            ),
            run_config=tune.RunConfig(
                storage_path=str(tune_files),
                verbose=0,
                callbacks=[recorder],
                failure_config=tune.FailureConfig(max_failures=MAX_RESTARTS),  # for a trial whose node is lost
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        with require_resources(resources):
            tuner.fit()


class _Recorder(tune.Callback):
    """Writes what happens to the trials into the store, and passes it on."""

    def __init__(self, store: TrialStore, runner: _TrialRunner, callback: SweepCallback) -> None:
        self.store, self._runner, self._callback = store, runner, callback
        self._drained_at = time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its callbacks, for a resumption that we never ask of it

    def record(self, trial: Trial, **changes: object) -> None:
        self._forward_metrics()
        self._callback.on_trial_update(self.store.record(trial, **changes))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if time.monotonic() > self._drained_at + METRICS_SECONDS:
            self._forward_metrics()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        ours, reported = self.store.trials[trial.config["number"]], trial.last_result
        if USER_ERROR in reported:
            self.record(ours, status="failed", error=reported[USER_ERROR])
            return
        result = RungResult(**{name: reported[name] for name in RungResult.model_fields})
        finished = result.progress == FULL_PROGRESS
        self.record(ours, readings=(*ours.readings, result), status="finished" if finished else "stopped")
        remove_tree((self._runner.checkpoints if finished else self._runner.models) / ours.name)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        error = Path(trial.error_file).read_text().strip()
        self.record(self.store.trials[trial.config["number"]], status="failed", error=error)

    def _forward_metrics(self) -> None:
        self._drained_at = time.monotonic()
        for number, step, metrics in self._runner.queue.drain():
            self._callback.on_trial_metrics(self.store.trials[number], step, metrics)


class _Search(Searcher):
    """Hands our trials to Tune. It has no state of its own to save."""

    def __init__(self, upcoming: Callable[[], Trial | None], recorder: _Recorder) -> None:
        super().__init__("score", "max")
        self._upcoming, self._recorder = upcoming, recorder

    def __reduce__(self) -> tuple[Any, ...]:
        return Searcher, ()

    def suggest(self, trial_id: str) -> Any:
        if (trial := self._upcoming()) is None:  # the result of a running trial may still promote another
            is_waiting = any(one.status == "running" for one in self._recorder.store.trials.values())
            return None if is_waiting else Searcher.FINISHED
        self._recorder.record(trial, status="running", error=None)
        return {"number": trial.number, "trial": trial.model_dump_json()}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Trainable(tune.Trainable):
    """Tune reuses it from trial to trial, and with one worker it trains by itself, so a trial starts no process."""

    def setup(self, config: dict[str, Any], runner: _TrialRunner) -> None:  # type: ignore[override]
        self._runner = runner
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._trial = Trial.model_validate_json(new_config["trial"])
        return True

    def step(self) -> dict[str, Any]:
        try:
            return self._runner(self._trial).model_dump() | {"done": True}
        except UserError as error:  # if raised, it would cost this process, and come back inside a traceback
            return {USER_ERROR: str(error), "done": True}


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
    # By default the task would join its trial's placement group, which has reserved nothing for it.
    task = ray.remote(scheduling_strategy="DEFAULT", **resources.task_options())(_run_here)
    return get_result(task.remote(resources, function, *arguments))


def _run_here[Result](resources: Resources, function: Callable[..., Result], *arguments: object) -> Result:
    use_cores(resources.cores)
    return function(*arguments)
