"""Monitoring a training: its loss and speed, its expected duration, and the cause of a loss that diverges."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from actorlab.core.errors import UserError
from actorlab.core.progress import format_duration
from actorlab.training.sampling import Sampler
from actorlab.training.settings import TrainSettings
from actorlab.training.task import TrainTask

TIMED_STEPS = 10
MAX_TIMED_SECONDS = 30  # applies on a CPU, where ten steps may take half an hour
MAX_SAMPLES_NAMED = 16


class MetricsMeter:
    """Accumulates the loss and the throughput since `restart`. Losses stay on their device until they are read."""

    def __init__(self, device: torch.device, unit: str) -> None:
        self._device, self._unit = device, unit
        self.restart()

    def restart(self) -> None:
        """Begin a new logging interval."""
        self.losses: list[torch.Tensor] = []  # one for each micro-batch
        self._terms, self._waited, self._started = 0, 0.0, time.perf_counter()

    def wait_for[Item](self, items: Iterator[Item]) -> Item:
        """Return the next item, and count the wait as time spent on data loading."""
        started = time.perf_counter()
        item = next(items)
        self._waited += time.perf_counter() - started
        return item

    def add(self, summed_loss: torch.Tensor, terms: int) -> None:
        """Record one micro-batch's summed loss and its number of loss terms."""
        self.losses.append(summed_loss.detach().float())
        self._terms += terms

    def read(self) -> dict[str, float]:
        """Return the interval's metrics over all workers. Every worker calls this."""
        totals = torch.cat(
            [torch.stack(self.losses).sum()[None], torch.tensor([self._terms, self._waited], device=self._device)]
        )
        dist.all_reduce(totals)
        loss, terms, waited = totals.tolist()
        elapsed, waited = time.perf_counter() - self._started, waited / dist.get_world_size()
        return {
            "train/loss": loss / terms,
            f"speed/{self._unit}_per_second": terms / elapsed,
            "speed/data_wait_seconds": waited,
            "speed/data_wait_share": waited / elapsed,
        }


class DurationEstimator:
    """Estimates the remaining time from the first steps.

    It uses the median, to ignore the steps that compile or wait for the first batch.
    """

    def __init__(self, settings: TrainSettings, device: torch.device, compiled: bool) -> None:
        self._settings, self._device = settings, device
        self._may_end_early = device.type == "cpu" and not compiled
        self._seconds: list[float] = []
        self._started, self._reported = time.perf_counter(), False

    def seconds_left(self, steps_done: int) -> float | None:
        """Return the estimate once enough steps are timed, and None before and after that.

        Every worker calls this after each step. It raises `UserError` if a CPU would exceed `max_cpu_hours`.
        """
        if self._reported:
            return None
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        slowest = torch.tensor(time.perf_counter() - self._started, device=self._device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)  # so that all workers make the same decision
        self._seconds.append(float(slowest))
        self._started = time.perf_counter()
        timed_enough = self._may_end_early and len(self._seconds) > 1 and sum(self._seconds) > MAX_TIMED_SECONDS
        if len(self._seconds) < TIMED_STEPS and not timed_enough:
            return None
        self._reported = True
        left = statistics.median_low(self._seconds) * (self._settings.steps - steps_done)
        limit = self._settings.max_cpu_hours
        if self._device.type == "cpu" and limit and left > 3600 * limit:
            raise UserError(self._too_long_message(left, limit))
        return left

    def _too_long_message(self, seconds: float, limit: float) -> str:
        section = self._settings.section
        return (
            f"This training would take about {format_duration(seconds)} on this CPU, and {section}.max_cpu_hours is "
            f"{limit:g}. You can:\n"
            "  - run it on a GPU;\n"
            f"  - start from a recipe for CPUs, with `actorlab init DIR --recipe {self._settings.cpu_recipe}`;\n"
            f"  - lower {section}.steps, which is {self._settings.steps};\n"
            f"  - or remove the limit, by setting {section}.max_cpu_hours to null in params.yaml."
        )


def divergence_error(losses: list[torch.Tensor], steps_done: int, sampler: Sampler, task: TrainTask[Any]) -> UserError:
    """Return an error that names the step and the samples at which the loss stopped being finite.

    `losses` are those of this worker's latest micro-batches. Searching them afterwards avoids waiting for the device at
    every step. Every worker calls this, and gets the same error.
    """
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, torch.stack(losses).cpu())
    # Find the first loss that is not finite or, if only their sum overflowed, the largest.
    magnitudes = torch.stack(gathered, dim=1).abs().nan_to_num(torch.inf, torch.inf)
    index, rank = divmod(int(magnitudes.argmax()), sampler.workers)
    step, micro_step = divmod(steps_done * sampler.accumulation_steps - len(losses) + index, sampler.accumulation_steps)
    samples = sampler.local_batch(step, rank, micro_step)
    names = list(dict.fromkeys(task.describe(samples if len(samples) else sampler.global_batch(step)[:1])))
    more = f" and {len(names) - MAX_SAMPLES_NAMED} more" if len(names) > MAX_SAMPLES_NAMED else ""
    return UserError(
        f"The loss stopped being finite at step {step + 1}, on {'; '.join(names[:MAX_SAMPLES_NAMED])}{more}. "
        "Check the labels of these samples. If they are correct, try a lower `lr`."
    )
