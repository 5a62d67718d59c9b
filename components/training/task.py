"""What the training loop needs from a task, and whom it tells how things go."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from actorlab.components.hardware import Hardware
from actorlab.components.places import Place
from actorlab.components.training.sampling import Pool


class Task[Batch](Protocol):
    """A model with its samples, loss and validation. It is pickled to each worker."""

    pool: Pool
    unit: str  # what the loss is averaged over, such as "boxes"
    score_name: str  # of what `validate` returns

    def build_model(self) -> nn.Module: ...

    def tune(self, model: nn.Module, hardware: Hardware) -> bool:
        """Hand the parts that train on a few fixed shapes to `torch.compile`, and say whether there are any."""
        return False

    def lr_scale(self, parameter_name: str) -> float: ...

    def load(self, samples: np.ndarray, seed: list[int]) -> Batch:
        """Read and augment. How a sample looks depends on `seed`, never on the samples beside it."""

    def describe(self, samples: np.ndarray) -> list[str]:
        """Where a user can find each."""

    def reads(self, samples: np.ndarray) -> list[Place]:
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
