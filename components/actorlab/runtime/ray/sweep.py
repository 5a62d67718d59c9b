"""Running a sweep on Ray Tune. The ledger, and not Tune's pickled state, is what an interrupted sweep goes on from."""

import gc
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

import ray
import torch
from ray import tune
from ray.tune.search import Searcher
from ray.util.queue import Queue

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath, fresh_copy, remove_tree, staged_write
from actorlab.runtime.ray.cluster import get_result, pinned_to_node, ray_cluster
from actorlab.runtime.ray.metrics_queue import QueueReporter
from actorlab.runtime.ray.resources import Resources, allocate_trainings, node_resources, require_resources
from actorlab.runtime.ray.training import MAX_RESTARTS, TrainingJob, fit_here, train_with_restarts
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
CURVE_SECONDS = 2  # between looks at the trials' curves

log = logging.getLogger(__name__)


class SweepCallback(Protocol):
    def on_trial_update(self, trial: Trial) -> None:
        """A trial has started, been scored or ended."""

    def on_trial_metrics(self, trial: Trial, step: int, metrics: dict[str, float]) -> None: ...


def run_sweep(
    subject: SweepTarget,
    settings: SweepSettings,
    training: TrainSettings,
    seed: int,
    ledger: TrialStore,
    checkpoints: StoragePath,
    watcher: SweepCallback,
) -> None:
    """Run the trials that the ledger lacks. `training` says how many workers each has."""
    unsettled = [trial for trial in ledger.trials.values() if not trial.has_result]

    def upcoming() -> Trial | None:
        return unsettled.pop(0) if unsettled else next_trial(settings, ledger.trials.values(), seed)

    if not unsettled and upcoming() is None:
        return
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # the watcher tells of a failed trial
    with (
        patch.dict(os.environ, TUNE_OPTIONS),
        ray_cluster(gpus=torch.cuda.is_available()) as private,
        scratch_folder() as tune_files,
    ):
        at_once, (share, *_) = allocate_trainings(node_resources(), [training] * settings.max_trials)
        log.info("Running %d trials at a time, each on %s.", at_once, share)
        curves = Queue(actor_options=pinned_to_node())
        plan = SweepContext(subject, settings.rungs, share, private, ledger.folder, checkpoints, curves)
        clerk = _Clerk(ledger, plan, watcher)
        tuner = tune.Tuner(
            tune.with_resources(tune.with_parameters(TrialRunner, plan=plan), trial_resources(share)),
            tune_config=tune.TuneConfig(
                search_alg=_Search(upcoming, clerk),
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=str(tune_files),
                verbose=0,
                callbacks=[clerk],
                failure_config=tune.FailureConfig(max_failures=MAX_RESTARTS),  # for a trial whose node is lost
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        with require_resources(share):
            tuner.fit()


class _Clerk(tune.Callback):
    """Keeps the ledger, and passes on what happens."""

    def __init__(self, ledger: TrialStore, plan: SweepContext, watcher: SweepCallback) -> None:
        self._ledger, self._plan, self._watcher = ledger, plan, watcher
        self._looked = time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its callbacks, for a resumption that we never ask of it

    @property
    def is_waiting(self) -> bool:
        return any(trial.status == "running" for trial in self._ledger.trials.values())

    def note(self, trial: Trial, **changes: object) -> None:
        self._pass_on_curves()
        self._watcher.on_trial_update(self._ledger.record(trial, **changes))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if time.monotonic() > self._looked + CURVE_SECONDS:
            self._pass_on_curves()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        ours, result = self._ours(trial), trial.last_result
        if MISTAKE in result:
            self.note(ours, status="failed", error=result[MISTAKE])
            return
        reading = RungResult(**{name: result[name] for name in RungResult.model_fields})
        finished = reading.progress == FULL_PROGRESS
        self.note(ours, readings=(*ours.readings, reading), status="finished" if finished else "stopped")
        remove_tree((self._plan.checkpoints if finished else self._plan.models) / ours.name)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.note(self._ours(trial), status="failed", error=Path(trial.error_file).read_text().strip())

    def _pass_on_curves(self) -> None:
        self._looked, curves = time.monotonic(), self._plan.curves
        for number, step, metrics in curves.get_nowait_batch(curves.size()):
            self._watcher.on_trial_metrics(self._ledger.trials[number], step, metrics)

    def _ours(self, trial: Any) -> Trial:
        return self._ledger.trials[trial.config["number"]]


class _Search(Searcher):
    def __init__(self, upcoming: Callable[[], Trial | None], clerk: _Clerk) -> None:
        super().__init__("score", "max")
        self._upcoming, self._clerk = upcoming, clerk

    def __reduce__(self) -> tuple[Any, ...]:
        return Searcher, ()

    def suggest(self, trial_id: str) -> Any:
        if (trial := self._upcoming()) is None:
            return None if self._clerk.is_waiting else Searcher.FINISHED
        self._clerk.note(trial, status="running", error=None)
        return {"number": trial.number, "trial": trial.model_dump_json()}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """The ledger has it."""

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


# JOINED: What Ray Tune runs for a sweep: one trial, trained on to its next look and scored there.

MISTAKE = "mistake"  # in the result of a trial that its settings made fail


class SweepTarget(Protocol):
    """What a sweep trains. It is pickled to the trials."""

    def task(self, point: SearchPoint) -> tuple[TrainTask[Any], TrainSettings, int]:
        """With how to train it, and its seed."""

    def evaluate_trial(self, point: SearchPoint, weights: Path, model: Path) -> tuple[float, float]:
        """Make the folder `model` from what a training saved. Returns its score, and its cost in GFLOPs."""


@dataclass(frozen=True)
class SweepContext:
    subject: SweepTarget
    looks: list[int]
    share: Resources
    private: bool
    models: StoragePath
    checkpoints: StoragePath
    curves: Queue  # takes a trial's number, a step and its metrics


class TrialRunner(tune.Trainable):
    """It is reused from trial to trial, and with one worker it trains by itself, so a trial starts no process."""

    def setup(self, config: dict[str, Any], plan: SweepContext) -> None:  # type: ignore[override]
        self._plan = plan
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._trial = Trial.model_validate_json(new_config["trial"])
        return True

    def step(self) -> dict[str, Any]:
        try:
            return self._advance().model_dump() | {"done": True}
        except UserError as error:  # raised, it would cost this process, and come back inside a traceback
            return {MISTAKE: str(error), "done": True}

    def _advance(self) -> RungResult:
        plan, trial = self._plan, self._trial
        progress = plan.looks[len(trial.readings)]
        task, settings, seed = self._run(plan.subject.task, trial.point)
        until, curves = math.ceil(settings.steps * progress / FULL_PROGRESS), QueueReporter(plan.curves, trial.number)
        job = TrainingJob(
            ray.put(task), settings, seed, plan.checkpoints / trial.name, plan.share, plan.private, curves, until
        )
        weights = train_with_restarts(job, fit_here if plan.share.workers == 1 else None)
        gc.collect()  # DeepSpeed's engine is full of cycles, and holds the model's memory
        score, gflops = self._run(_assess, plan.subject, trial.point, weights, plan.models / trial.name)
        return RungResult(progress=progress, step=until, score=score, gflops=gflops)

    def _run[Result](self, work: Callable[..., Result], *arguments: object) -> Result:
        """A trial with several workers holds no device itself, and borrows one of theirs between their runs."""
        share = self._plan.share
        if share.workers == 1:
            return _with_cores(share.cores, work, *arguments)
        return run_on_worker(share, work, *arguments)


def trial_resources(share: Resources) -> dict[str, float]:
    """What Tune reserves for a trial. It must be something, and Ray Train reserves several workers itself."""
    return {"CPU": share.cores, "GPU": int(share.gpu)} if share.workers == 1 else {"memory": 1}


def run_on_worker[Result](share: Resources, work: Callable[..., Result], *arguments: object) -> Result:
    """With one worker's cores and GPU. On a GPU its process then ends, as nothing else frees all that CUDA holds."""
    task = ray.remote(
        num_cpus=share.cores, num_gpus=int(share.gpu), max_calls=int(share.gpu), scheduling_strategy="DEFAULT"
    )(_with_cores)
    return get_result(task.remote(share.cores, work, *arguments))


def _assess(subject: SweepTarget, point: SearchPoint, weights: StoragePath, model: StoragePath) -> tuple[float, float]:
    with fresh_copy(weights) as trained, staged_write(model) as draft:
        return subject.evaluate_trial(point, trained, draft)


def _with_cores[Result](cores: int, work: Callable[..., Result], *arguments: object) -> Result:
    torch.set_num_threads(max(1, cores))
    return work(*arguments)
