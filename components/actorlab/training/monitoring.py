"""The figures behind the training curves."""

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


class Meter:
    """Sums over the steps since `restart`. The losses stay on their device until they are read."""

    def __init__(self, device: torch.device, unit: str) -> None:
        self._device, self._unit = device, unit
        self.restart()

    def restart(self) -> None:
        self.losses: list[torch.Tensor] = []  # of each pass
        self._units, self._waited, self._began = 0, 0.0, time.perf_counter()

    def wait_for[Item](self, items: Iterator[Item]) -> Item:
        asked = time.perf_counter()
        item = next(items)
        self._waited += time.perf_counter() - asked
        return item

    def add(self, summed_loss: torch.Tensor, units: int) -> None:
        self.losses.append(summed_loss.detach().float())
        self._units += units

    def read(self) -> dict[str, float]:
        """Over all workers, each of which must call this."""
        totals = torch.cat(
            [torch.stack(self.losses).sum()[None], torch.tensor([self._units, self._waited], device=self._device)]
        )
        dist.all_reduce(totals)
        loss, units, waited = totals.tolist()
        elapsed, waited = time.perf_counter() - self._began, waited / dist.get_world_size()
        return {
            "train/loss": loss / units,
            f"speed/{self._unit}_per_second": units / elapsed,
            "speed/data_wait_seconds": waited,
            "speed/data_wait_share": waited / elapsed,
        }


# JOINED: How long a training will take, judged from its first steps.

TIMED_STEPS = 10
ENOUGH_SECONDS = 30  # on a CPU, where ten steps may take half an hour


class Estimate:
    """Times the first steps. The median leaves out those that compile, or wait for the first batch."""

    def __init__(self, settings: TrainSettings, device: torch.device, compiled: bool) -> None:
        self._settings, self._device = settings, device
        self._may_end_early = device.type == "cpu" and not compiled
        self._seconds: list[float] = []
        self._began, self._is_made = time.perf_counter(), False

    def seconds_left(self, steps_done: int) -> float | None:
        """Every worker calls this after each step. It answers once, and refuses a training that is too long."""
        if self._is_made:
            return None
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        slowest = torch.tensor(time.perf_counter() - self._began, device=self._device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)  # so that all workers decide alike
        self._seconds.append(float(slowest))
        self._began = time.perf_counter()
        timed_enough = self._may_end_early and len(self._seconds) > 1 and sum(self._seconds) > ENOUGH_SECONDS
        if len(self._seconds) < TIMED_STEPS and not timed_enough:
            return None
        self._is_made = True
        left = statistics.median_low(self._seconds) * (self._settings.steps - steps_done)
        limit = self._settings.max_cpu_hours
        if self._device.type == "cpu" and limit and left > 3600 * limit:
            raise UserError(self._too_long(left, limit))
        return left

    def _too_long(self, seconds: float, limit: float) -> str:
        section = self._settings.section
        return (
            f"This training would take about {format_duration(seconds)} on this CPU, and {section}.max_cpu_hours is "
            f"{limit:g}. You can:\n"
            "  - run it on a GPU;\n"
            f"  - start from a recipe for CPUs, with `actorlab init DIR --recipe {self._settings.cpu_recipe}`;\n"
            f"  - lower {section}.steps, which is {self._settings.steps};\n"
            f"  - or let it go on, by setting {section}.max_cpu_hours to null in params.yaml."
        )


# JOINED: Finding where a loss stopped being finite, without making the device wait at every step.

SAMPLES_NAMED = 16


def divergence(losses: list[torch.Tensor], steps_done: int, sampler: Sampler, task: TrainTask[Any]) -> UserError:
    """`losses` are those of this worker's latest passes. Every worker calls this, and gets the same error."""
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, torch.stack(losses).cpu())
    # The first that is not finite or, if only their sum overflowed, the largest.
    sizes = torch.stack(everyones, dim=1).abs().nan_to_num(torch.inf, torch.inf)
    latest, rank = divmod(int(sizes.argmax()), sampler.workers)
    step, forward_pass = divmod(steps_done * sampler.passes - len(losses) + latest, sampler.passes)
    samples = sampler.share(step, rank, forward_pass)
    names = list(dict.fromkeys(task.describe(samples if len(samples) else sampler.global_batch(step)[:1])))
    more = f" and {len(names) - SAMPLES_NAMED} more" if len(names) > SAMPLES_NAMED else ""
    return UserError(
        f"The loss stopped being finite at step {step + 1}, on {'; '.join(names[:SAMPLES_NAMED])}{more}. "
        "If their labels are sound, try a lower `lr`."
    )
