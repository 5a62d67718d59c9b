"""The training loop for detectors and action models.

Every worker runs it, inside a process group that the caller has set up.
"""

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from actorlab.core.paths import StoragePath, staged_write
from actorlab.training.checkpoints import Checkpointer, TrainState
from actorlab.training.engine import Engine, deepspeed_engine, gather_model, learning_rate, set_learning_rate
from actorlab.training.hardware import Hardware
from actorlab.training.micro_batch import choose_micro_batch
from actorlab.training.monitoring import DurationEstimator, MetricsMeter, divergence_error
from actorlab.training.sampling import Sampler
from actorlab.training.settings import TrainSettings
from actorlab.training.task import MICRO_BATCH, SECONDS_LEFT, Reporter, TrainTask
from actorlab.video.clips import Cropper
from actorlab.video.loaders import get_cropper


def train(
    task: TrainTask[Any],
    settings: TrainSettings,
    seed: int,
    folder: StoragePath,
    reporter: Reporter,
    until: int | None = None,
    halvings: int = 0,
) -> StoragePath:
    """Train the task's model, and return the folder of the best weights.

    Training resumes from the checkpoint in `folder`, if there is one. If `until` is less than `settings.steps`, it
    pauses after that step and returns the weights as they are then. `halvings` is the number of earlier attempts that
    ran out of memory, each of which halves the micro-batch.
    """
    rank, until = dist.get_rank(), until or settings.steps
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))  # as DeepSpeed will; Ray's choice can differ
    hardware = Hardware.detect(settings.precision, settings.loaders)
    get_cropper(hardware.loaders)  # the loaders' fork server starts while the model is built
    micro_batch = choose_micro_batch(task, settings, hardware, halvings)
    sampler = Sampler(task.pool, settings.batch, micro_batch, dist.get_world_size(), seed)
    torch.manual_seed(seed)
    model = task.build_model()
    torch.backends.cudnn.benchmark = compiled = task.maybe_compile(model, hardware)

    with deepspeed_engine(model, task.lr_scale, settings, sampler, hardware) as engine:
        checkpointer = Checkpointer(folder, task.state())
        state = checkpointer.restore(engine)
        micro_batches = _micro_batches(task, sampler, hardware, range(state.step, until))
        meter = MetricsMeter(hardware.device, task.unit)
        estimator = DurationEstimator(settings, hardware.device, compiled)

        for step in range(state.step, until):
            hardware.seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0]))
            rate = learning_rate(settings, step)
            set_learning_rate(engine, rate)
            loss_share = torch.zeros((), device=hardware.device)
            for _ in range(sampler.accumulation_steps):
                batch, terms, weight = meter.wait_for(micro_batches)
                loss = task.summed_loss(engine, batch)
                engine.backward(loss * weight)
                engine.step()
                meter.add(loss * bool(terms), terms)
                loss_share += loss.detach() * weight / (sampler.workers * sampler.accumulation_steps)
            task.end_step(loss_share)

            state.step = step + 1
            if (seconds_left := estimator.seconds_left(state.step)) is not None and rank == 0:
                reporter.report(state.step, {SECONDS_LEFT: seconds_left, MICRO_BATCH: micro_batch})
            validating = state.step % settings.validate_every == 0 or state.step == settings.steps
            checkpoint_due = state.step % settings.checkpoint_every == 0 or state.step == until
            saving = checkpoint_due and state.step < settings.steps
            if validating or saving or state.step % settings.log_every == 0:
                metrics = meter.read() | {"train/lr": rate}
                if not math.isfinite(metrics["train/loss"]):
                    raise divergence_error(meter.losses, state.step, sampler, task)
                if validating:
                    metrics |= _validate(task, engine, hardware, state, checkpointer)
                if saving:
                    checkpointer.save(engine, state)
                if rank == 0:
                    reporter.report(state.step, metrics)
                meter.restart()
        if until == settings.steps:
            return checkpointer.model_folder(state.best_step)
        _save(task, gather_model(engine, task.build_model), folder / "paused")
        return folder / "paused"


class MicroBatch(NamedTuple):
    """A task's batch for one forward pass, with the weight of its loss."""

    batch: Any
    terms: int  # the number of terms in the summed loss
    weight: float  # scales the summed loss to this micro-batch's part of the global batch's mean loss


def _micro_batches(task: TrainTask[Any], sampler: Sampler, hardware: Hardware, steps: range) -> Iterator[MicroBatch]:
    """Yield this worker's micro-batches, prefetched and on its device.

    Only this thread asks the sampler for batches, because its cache of epochs is not thread-safe.
    """

    def load(key: tuple[int, np.ndarray, np.ndarray], cropper: Cropper) -> MicroBatch:
        step, local, global_batch = key
        # Every worker must join each reduction, so a worker with no samples runs one with a weight of 0.
        batch = task.load(local if len(local) else global_batch[:1], [sampler.seed, step], cropper, global_batch)
        terms = int(task.pool.loss_terms[local].sum())
        # DeepSpeed takes a plain mean of the micro-batches, which would favour those with few loss terms.
        weight = sampler.workers * sampler.accumulation_steps / int(task.pool.loss_terms[global_batch].sum())
        return MicroBatch(batch, terms, weight if terms else 0.0)

    keys = (
        (step, sampler.local_batch(step, dist.get_rank(), micro_step), sampler.global_batch(step))
        for step in steps
        for micro_step in range(sampler.accumulation_steps)
    )
    return hardware.prefetch_to_device(hardware.prefetch(load, keys, sampler.micro_batch))


def _validate(
    task: TrainTask[Any], engine: Engine, hardware: Hardware, state: TrainState, checkpointer: Checkpointer
) -> dict[str, float]:
    """Score the model, and save it if it is the best so far. Without validation data, the latest is the best."""
    model = gather_model(engine, task.build_model)
    score = task.validate(model.eval(), hardware)
    model.train()
    if score is None or score >= state.best_score:
        state.best_score, state.best_step = score or 0.0, state.step
        _save(task, model, checkpointer.model_folder(state.step))
    return {} if score is None else {f"train/val_{task.score_name}": score}


def _save(task: TrainTask[Any], model: nn.Module, folder: StoragePath) -> None:
    if dist.get_rank() == 0:
        with staged_write(folder) as staged:
            task.save(model, staged)
