"""Turning an action network's logits into a loss, and into probabilities."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

FOCAL_GAMMA, FOCAL_SOFTMAX_WEIGHT = 2, 1.2
MASKED_LOGIT = -1e30  # not infinite, so that a person with nothing labelled gives no NaN


@dataclass(frozen=True)
class ActionObjective:
    """The loss and activation of the outputs. The `exclusive` ones share a softmax, and the others have sigmoids.

    `zero_shot` are those of the `independent` outputs that would be exclusive if they had been trained. They keep their
    probabilities, and the softmax shares what they leave.
    """

    exclusive: tuple[int, ...]
    independent: tuple[int, ...]
    focal: bool = False
    zero_shot: tuple[int, ...] = ()

    def loss(self, logits: Tensor, actions: Tensor, labelled: Tensor) -> Tensor:
        """Return the loss, summed over people. All arguments are (people, outputs), and `labelled` is a mask.

        Plain sigmoid losses are averaged over the classes, and focal ones are summed.
        """
        total = logits.new_zeros(())
        if self.independent:
            columns = _on_device(self.independent, logits.device)
            losses = functional.binary_cross_entropy_with_logits(logits, actions.float(), reduction="none")
            total = total + (self._apply_focal(losses) * labelled)[:, columns].sum() / (
                1 if self.focal else len(columns)
            )
        if self.exclusive:
            columns = _on_device(self.exclusive, logits.device)
            losses = -logits.masked_fill(~labelled, MASKED_LOGIT)[:, columns].log_softmax(1)
            chosen = torch.where((actions & labelled)[:, columns], losses, 0)
            total = total + self._apply_focal(chosen).sum() * (FOCAL_SOFTMAX_WEIGHT if self.focal else 1)
        return total

    def probabilities(self, logits: Tensor, labelled: Tensor) -> Tensor:
        """Return probabilities of (people, outputs), which are 0 where `labelled` is false.

        They are float64, because in float32 confident scores would round to 1 and tie.
        """
        return self.activate(logits.double().masked_fill(~labelled, MASKED_LOGIT)) * labelled

    def activate(self, logits: Tensor) -> Tensor:
        """Apply the softmax and the sigmoids to logits of (people, outputs), in their own precision."""
        probabilities = logits.sigmoid()
        if columns := list(self.exclusive):
            left = 1 - probabilities[:, list(self.zero_shot)].sum(1, keepdim=True).clamp(max=1) if self.zero_shot else 1
            probabilities[:, columns] = logits[:, columns].softmax(1) * left
        return probabilities

    def _apply_focal(self, losses: Tensor) -> Tensor:
        return losses * (-losses).expm1() ** FOCAL_GAMMA if self.focal else losses


@cache
def _on_device(columns: tuple[int, ...], device: torch.device) -> Tensor:
    """Cache column indices on a device. Indexing by a list would copy it at every step, and make the host wait."""
    return torch.tensor(columns, device=device)
