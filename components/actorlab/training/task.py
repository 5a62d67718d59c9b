"""What the training loop needs from a task, and whom it tells how things go."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from actorlab.core.paths import StoragePath
from actorlab.training.hardware import Hardware
from actorlab.training.sampling import SamplePool
from actorlab.video.clips import Cropper, crop_in_process

# Reported once, after the first steps.
SECONDS_LEFT, MICRO_BATCH = "speed/expected_seconds", "train/micro_batch"


class TrainTask[Batch](Protocol):
    """A model with its samples, loss and validation. It is pickled to each worker."""

    pool: SamplePool
    unit: str  # what the loss is averaged over, such as "boxes"
    score_name: str  # of what `validate` returns
    max_micro_batch: int | None = None  # if something other than memory limits it

    def build_model(self) -> nn.Module: ...

    def maybe_compile(self, model: nn.Module, hardware: Hardware) -> bool:
        """Hand the parts that train on a few fixed shapes to `torch.compile`, and say whether there are any."""
        return False

    def lr_scale(self, parameter_name: str) -> float: ...

    def load(
        self,
        samples: np.ndarray,
        seed: list[int],
        cropper: Cropper = crop_in_process,
        global_batch: np.ndarray | None = None,
    ) -> Batch:
        """Read and augment. Several threads may call this at once.

        A sample's loss may depend on `seed` and on the step's `global_batch`, but never on how that is divided.
        """

    def largest_sample(self) -> Batch:
        """The one that needs the most memory. Its loss is computed only to measure that."""

    def describe(self, samples: np.ndarray) -> list[str]:
        """Where a user can find each."""

    def files_needed(self, samples: np.ndarray) -> list[StoragePath]:
        """The files that loading them needs, in the order of their first use."""

    def summed_loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        """The sum of the losses of the batch's units. The batch is on the model's device."""

    def end_step(self, loss_share: torch.Tensor) -> None:
        """Every worker calls this after each step, with its part of the step's mean loss."""
        return

    def state(self) -> dict[str, torch.Tensor]:
        """What a checkpoint holds beside the engine. It is alike on all workers, and is restored in place."""
        return {}

    def validate(self, model: nn.Module, hardware: Hardware) -> float | None:
        """Higher is better; None if nothing is held out. Every worker calls this, and gets the same answer."""

    def save(self, model: nn.Module, folder: Path) -> None: ...


class Reporter(Protocol):
    def report(self, step: int, metrics: dict[str, float]) -> None:
        """Called on the first worker, with the number of steps done."""
