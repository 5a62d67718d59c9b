"""From logits to a loss, and to probabilities."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

FOCUS, FOCAL_SOFTMAX_WEIGHT = 2, 1.2
UNLIKELY = -1e30  # not infinite, so that a person with nothing labelled gives no NaN


@dataclass(frozen=True)
class ActionObjective:
    """The `exclusive` outputs share a softmax, and each of the others has a sigmoid."""

    exclusive: tuple[int, ...]
    independent: tuple[int, ...]
    focal: bool = False

    def loss(self, logits: Tensor, actions: Tensor, labelled: Tensor) -> Tensor:
        """Summed over people. Plain sigmoid losses are averaged over classes, and focal ones added up."""
        total = logits.new_zeros(())
        if self.independent:
            columns = _on_device(self.independent, logits.device)
            losses = functional.binary_cross_entropy_with_logits(logits, actions.float(), reduction="none")
            total = total + (self._focused(losses) * labelled)[:, columns].sum() / (1 if self.focal else len(columns))
        if self.exclusive:
            columns = _on_device(self.exclusive, logits.device)
            losses = -logits.masked_fill(~labelled, UNLIKELY)[:, columns].log_softmax(1)
            chosen = torch.where((actions & labelled)[:, columns], losses, 0)
            total = total + self._focused(chosen).sum() * (FOCAL_SOFTMAX_WEIGHT if self.focal else 1)
        return total

    def probabilities(self, logits: Tensor, labelled: Tensor) -> Tensor:
        """0 where a class is not labelled. In single precision, confident scores would round to 1 and tie."""
        return self.activate(logits.double().masked_fill(~labelled, UNLIKELY)) * labelled

    def activate(self, logits: Tensor) -> Tensor:
        """The probability of every output, in the precision of the logits."""
        chances = logits.sigmoid()
        if columns := list(self.exclusive):
            chances[:, columns] = logits[:, columns].softmax(1)
        return chances

    def _focused(self, losses: Tensor) -> Tensor:
        return losses * (-losses).expm1() ** FOCUS if self.focal else losses


@cache
def _on_device(columns: tuple[int, ...], device: torch.device) -> Tensor:
    """Indexing by a list would copy it there at every step, and make the host wait."""
    return torch.tensor(columns, device=device)
