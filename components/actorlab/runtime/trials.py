"""What Ray Tune runs for a sweep: one trial, trained on to its next look and scored there."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import ray
import torch
from ray import tune
from ray.util.queue import Queue

from actorlab.core.errors import UserError
from actorlab.core.places import Place, as_it_is_now, writing
from actorlab.runtime.cluster import result_of
from actorlab.runtime.placement import Share
from actorlab.runtime.relay import QueueReporter
from actorlab.runtime.workers import Job, fit, fit_here
from actorlab.training.settings import TrainSettings
from actorlab.training.task import Task
from actorlab.tuning.ledger import Reading, Trial
from actorlab.tuning.settings import WHOLE, Point

MISTAKE = "mistake"  # in the result of a trial that its settings made fail


class Subject(Protocol):
    """What a sweep trains. It is pickled to the trials."""

    def task(self, point: Point) -> tuple[Task[Any], TrainSettings, int]:
        """With how to train it, and its seed."""

    def assess(self, point: Point, weights: Path, model: Path) -> tuple[float, float]:
        """Make the folder `model` from what a training saved. Returns its score, and its cost in GFLOPs."""


@dataclass(frozen=True)
class Plan:
    subject: Subject
    looks: list[int]
    share: Share
    private: bool
    models: Place
    checkpoints: Place
    curves: Queue  # takes a trial's number, a step and its metrics


class TrialRunner(tune.Trainable):
    """It is reused from trial to trial, and with one worker it trains by itself, so a trial starts no process."""

    def setup(self, config: dict[str, Any], plan: Plan) -> None:  # type: ignore[override]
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

    def _advance(self) -> Reading:
        plan, trial = self._plan, self._trial
        progress = plan.looks[len(trial.readings)]
        task, settings, seed = self._run(plan.subject.task, trial.point)
        until, curves = math.ceil(settings.steps * progress / WHOLE), QueueReporter(plan.curves, trial.number)
        job = Job(ray.put(task), settings, seed, plan.checkpoints / trial.name, plan.share, plan.private, curves, until)
        weights = fit(job, fit_here if plan.share.workers == 1 else None)
        gc.collect()  # DeepSpeed's engine is full of cycles, and holds the model's memory
        score, gflops = self._run(_assess, plan.subject, trial.point, weights, plan.models / trial.name)
        return Reading(progress=progress, step=until, score=score, gflops=gflops)

    def _run[Result](self, work: Callable[..., Result], *arguments: object) -> Result:
        """A trial with several workers holds no device itself, and borrows one of theirs between their runs."""
        share = self._plan.share
        if share.workers == 1:
            return _with_cores(share.cores, work, *arguments)
        return run_on_worker(share, work, *arguments)


def resources(share: Share) -> dict[str, float]:
    """What Tune reserves for a trial. It must be something, and Ray Train reserves several workers itself."""
    return {"CPU": share.cores, "GPU": int(share.gpu)} if share.workers == 1 else {"memory": 1}


def run_on_worker[Result](share: Share, work: Callable[..., Result], *arguments: object) -> Result:
    """With one worker's cores and GPU. On a GPU its process then ends, as nothing else frees all that CUDA holds."""
    task = ray.remote(
        num_cpus=share.cores, num_gpus=int(share.gpu), max_calls=int(share.gpu), scheduling_strategy="DEFAULT"
    )(_with_cores)
    return result_of(task.remote(share.cores, work, *arguments))


def _assess(subject: Subject, point: Point, weights: Place, model: Place) -> tuple[float, float]:
    with as_it_is_now(weights) as trained, writing(model) as draft:
        return subject.assess(point, trained, draft)


def _with_cores[Result](cores: int, work: Callable[..., Result], *arguments: object) -> Result:
    torch.set_num_threads(max(1, cores))
    return work(*arguments)
