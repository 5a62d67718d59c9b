"""How long a training will take, judged from its first steps."""

import statistics
import time

import torch
import torch.distributed as dist

from actorlab.core.errors import UserError
from actorlab.core.progress import duration
from actorlab.training.settings import TrainSettings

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
            f"This training would take about {duration(seconds)} on this CPU, and {section}.max_cpu_hours is "
            f"{limit:g}. You can:\n"
            "  - run it on a GPU;\n"
            f"  - start from a recipe for CPUs, with `actorlab init DIR --recipe {self._settings.cpu_recipe}`;\n"
            f"  - lower {section}.steps, which is {self._settings.steps};\n"
            f"  - or let it go on, by setting {section}.max_cpu_hours to null in params.yaml."
        )
