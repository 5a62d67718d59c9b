"""AIA's asynchronous memory: each training keyframe's actors, as the model last saw them."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from actorlab.models.action.batches import Keyframes
from actorlab.models.action.interaction import InteractionSettings
from actorlab.models.action.windows import Windows, gathered
from actorlab.models.weights import Tensors


class Memory:
    """Every worker holds the same table, and changes it only between steps."""

    def __init__(self, keyframes: Keyframes, settings: InteractionSettings, width: int) -> None:
        self._keyframes, self._seconds = keyframes, 2 * settings.reach + 1
        self._windows = Windows(keyframes, settings.people)
        self._features = np.zeros((self._windows.counts.sum(), width), np.float16)
        self._losses = np.zeros(len(self._features), np.float32)  # of the step that wrote each row
        self._latest_loss = np.zeros(1, np.float32)
        self._seen: list[tuple[int, torch.Tensor]] = []

    def read(self, numbers: list[int]) -> torch.Tensor:
        """A feature counts for less, the further the loss has moved since it was written."""
        rows = self._windows.around(self._keyframes, numbers, self._seconds)
        low, high = (pick(self._losses[rows], self._latest_loss) for pick in (np.minimum, np.maximum))
        trust = np.divide(low, high, out=np.ones_like(low), where=high > 0)
        return torch.from_numpy(gathered(self._features, rows) * trust[..., None])

    def note(self, keyframe: int, actors: torch.Tensor) -> None:
        self._seen.append((keyframe, actors[: self._windows.counts[keyframe]]))

    def end_step(self, loss_share: float) -> None:
        """Every worker calls this, with its part of the step's mean loss."""
        shares: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shares, (loss_share, [(number, one.half().cpu().numpy()) for number, one in self._seen]))
        self._seen, self._latest_loss[0] = [], sum(loss for loss, _ in shares)
        for keyframe, actors in (seen for _, part in shares for seen in part):
            rows = self._windows.starts[keyframe] + np.arange(len(actors))
            self._features[rows], self._losses[rows] = actors, self._latest_loss

    def state(self) -> Tensors:
        """Views, so that writing to them restores it."""
        arrays = {"features": self._features, "losses": self._losses, "latest_loss": self._latest_loss}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
