"""The interfaces between the training loop and its callers: the task to train, and the reporter of metrics."""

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

# The names of two metrics that are reported once, after the first steps.
SECONDS_LEFT, MICRO_BATCH = "speed/expected_seconds", "train/micro_batch"


class TrainTask[Batch](Protocol):
    """A model together with its samples, loss and validation. It is pickled and sent to each worker.

    A sample is an index into `pool`.
    """

    pool: SamplePool
    unit: str  # what the loss is averaged over, such as "boxes"
    score_name: str  # the name of the metric that `validate` returns
    max_micro_batch: int | None = None  # a limit that does not come from memory

    def build_model(self) -> nn.Module:
        """Return a new model with its initial weights, on the CPU."""

    def maybe_compile(self, model: nn.Module, hardware: Hardware) -> bool:
        """Apply `torch.compile` to the parts that train on a few fixed shapes, and return whether there are any."""
        return False

    def lr_scale(self, parameter_name: str) -> float:
        """Return the factor by which this parameter's learning rate differs from the schedule's."""

    def load(
        self,
        samples: np.ndarray,
        seed: list[int],
        cropper: Cropper = crop_in_process,
        global_batch: np.ndarray | None = None,
    ) -> Batch:
        """Read and augment these samples as one batch. Several threads may call this at once.

        A sample's loss may depend on `seed` and on the step's `global_batch`, but never on how the global batch is
        divided into micro-batches.
        """

    def largest_sample(self) -> Batch:
        """Return a batch of the one sample that needs the most memory. It is used only to measure that memory."""

    def describe(self, samples: np.ndarray) -> list[str]:
        """Return each sample's video and time, for error messages."""

    def files_needed(self, samples: np.ndarray) -> list[StoragePath]:
        """Return the files that loading these samples reads, in the order of their first use."""

    def summed_loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        """Return the sum of the batch's loss terms, as a scalar. The batch is already on the model's device."""

    def end_step(self, loss_share: torch.Tensor) -> None:
        """Update any state after an optimiser step. Every worker calls this with its part of the step's mean loss."""
        return

    def state(self) -> dict[str, torch.Tensor]:
        """Return further tensors to checkpoint. They are equal on all workers, and are restored in place."""
        return {}

    def validate(self, model: nn.Module, hardware: Hardware) -> float | None:
        """Return the validation score, where higher is better, or None if there is no validation data.

        Every worker calls this, and gets the same result.
        """

    def save(self, model: nn.Module, folder: Path) -> None:
        """Write the model's weights and card to a new folder."""


class Reporter(Protocol):
    """Receives the metrics of a training."""

    def report(self, step: int, metrics: dict[str, float]) -> None:
        """Record the metrics after `step` steps. The loop calls this on rank 0 only."""
