"""The one training loop. Every worker runs it, inside a process group that its caller set up."""

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from actorlab.core.paths import StoragePath, staged_write
from actorlab.training.checkpoints import Checkpoints, Position
from actorlab.training.engine import Engine, deepspeed_engine, learning_rate, set_learning_rate, whole_model
from actorlab.training.hardware import Hardware
from actorlab.training.micro_batch import choose_micro_batch
from actorlab.training.monitoring import Estimate, Meter, divergence
from actorlab.training.sampling import Sampler
from actorlab.training.settings import TrainSettings
from actorlab.training.task import MICRO_BATCH, SECONDS_LEFT, Reporter, TrainTask
from actorlab.video.clips import Cropper
from actorlab.video.loaders import get_cropper


class MicroBatch(NamedTuple):
    batch: Any
    units: int
    weight: float  # turns its summed loss into its part of the global batch's mean


def train(
    task: TrainTask[Any],
    settings: TrainSettings,
    seed: int,
    folder: StoragePath,
    reporter: Reporter,
    until: int | None = None,
    halvings: int = 0,
) -> StoragePath:
    """Train, going on from the checkpoint in `folder` if there is one. Returns the best model's folder.

    It pauses after `until` steps, if that is short of the end, and then returns the model as it is there.
    `halvings` counts the earlier attempts that ran out of memory.
    """
    rank, until = dist.get_rank(), until or settings.steps
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))  # DeepSpeed's choice; Ray's can differ
    hardware = Hardware.detect(settings.precision, settings.loaders)
    get_cropper(hardware.loaders)  # their server starts while the model is built
    micro_batch = choose_micro_batch(task, settings, hardware, halvings)
    sampler = Sampler(task.pool, settings.batch, micro_batch, dist.get_world_size(), seed)
    torch.manual_seed(seed)
    model = task.build_model()
    torch.backends.cudnn.benchmark = compiled = task.maybe_compile(model, hardware)

    with deepspeed_engine(model, task.lr_scale, settings, sampler, hardware) as engine:
        checkpoints = Checkpoints(folder, task.state())
        position = checkpoints.restore(engine)
        micro_batches = _micro_batches(task, sampler, hardware, range(position.step, until))
        meter, estimate = Meter(hardware.device, task.unit), Estimate(settings, hardware.device, compiled)

        for step in range(position.step, until):
            hardware.seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0]))
            rate = learning_rate(settings, step)
            set_learning_rate(engine, rate)
            loss_share = torch.zeros((), device=hardware.device)
            for _ in range(sampler.passes):
                batch, units, weight = meter.wait_for(micro_batches)
                loss = task.summed_loss(engine, batch)
                engine.backward(loss * weight)
                engine.step()
                meter.add(loss * bool(units), units)
                loss_share += loss.detach() * weight / (sampler.workers * sampler.passes)
            task.end_step(loss_share)

            position.step = step + 1
            if (left := estimate.seconds_left(position.step)) is not None and rank == 0:
                reporter.report(position.step, {SECONDS_LEFT: left, MICRO_BATCH: micro_batch})
            validating = position.step % settings.validate_every == 0 or position.step == settings.steps
            saving = (
                position.step % settings.checkpoint_every == 0 or position.step == until
            ) and position.step < settings.steps
            if validating or saving or position.step % settings.log_every == 0:
                metrics = meter.read() | {"train/lr": rate}
                if not math.isfinite(metrics["train/loss"]):
                    raise divergence(meter.losses, position.step, sampler, task)
                if validating:
                    metrics |= _validate(task, engine, hardware, position, checkpoints)
                if saving:
                    checkpoints.save(engine, position)
                if rank == 0:
                    reporter.report(position.step, metrics)
                meter.restart()
        if until == settings.steps:
            return checkpoints.model_folder(position.best_step)
        _save(task, whole_model(engine, task.build_model), folder / "paused")
        return folder / "paused"


def _micro_batches(task: TrainTask[Any], sampler: Sampler, hardware: Hardware, steps: range) -> Iterator[MicroBatch]:
    """This worker's, on its device. The sampler stays on this thread, as it keeps its latest epochs."""

    def load(chosen: tuple[int, np.ndarray, np.ndarray], cropper: Cropper) -> MicroBatch:
        step, mine, everyone = chosen
        # Workers must keep in step, so one with nothing to do runs a sample that counts for nothing.
        batch = task.load(mine if len(mine) else everyone[:1], [sampler.seed, step], cropper, everyone)
        units = int(task.pool.loss_terms[mine].sum())
        # DeepSpeed averages over workers and passes, which would favour those with few units.
        weight = sampler.workers * sampler.passes / int(task.pool.loss_terms[everyone].sum())
        return MicroBatch(batch, units, weight if units else 0.0)

    passes = (
        (step, sampler.share(step, dist.get_rank(), forward_pass), sampler.global_batch(step))
        for step in steps
        for forward_pass in range(sampler.passes)
    )
    return hardware.prefetch_to_device(hardware.prefetch(load, passes, sampler.micro_batch))


def _validate(
    task: TrainTask[Any], engine: Engine, hardware: Hardware, position: Position, checkpoints: Checkpoints
) -> dict[str, float]:
    """Score the model, and keep it if it is the best so far. With no score, the latest is the best."""
    model = whole_model(engine, task.build_model)
    score = task.validate(model.eval(), hardware)
    model.train()
    if score is None or score >= position.best_score:
        position.best_score, position.best_step = score or 0.0, position.step
        _save(task, model, checkpoints.model_folder(position.step))
    return {} if score is None else {f"train/val_{task.score_name}": score}


def _save(task: TrainTask[Any], model: nn.Module, place: StoragePath) -> None:
    if dist.get_rank() == 0:
        with staged_write(place) as draft:
            task.save(model, draft)
