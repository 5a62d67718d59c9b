"""Dropout whose mask for a person or a clip does not depend on what else is in the batch."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

BITS = 32


class SeededDropout(nn.Module):
    """Each row has a seed, so any micro-batch size and any number of workers train the same weights.

    A feature is dropped by a multiply-shift hash: of the row's seed, and a fixed random number for its column.
    """

    def __init__(self, rate: float = 0.2) -> None:
        super().__init__()
        self.rate, self.number = rate, 0

    def forward(self, features: Tensor, seeds: Tensor | None) -> Tensor:
        """`seeds` has the first axes of `features`, and is below 2**32. With None, this is ordinary dropout."""
        if seeds is None or not (self.training and self.rate):
            return functional.dropout(features, self.rate, self.training)
        columns = _column_numbers(self.number, features.shape[seeds.ndim :].numel(), features.device)
        kept = ((seeds[..., None] | 1) * columns & (2**BITS - 1)) >= int(self.rate * 2**BITS)
        return features * kept.view(features.shape) / (1 - self.rate)


def number_dropouts(network: nn.Module) -> None:
    """So that no two of its layers drop the same columns."""
    for number, layer in enumerate(one for one in network.modules() if isinstance(one, SeededDropout)):
        layer.number = number


@cache
def _column_numbers(layer: int, count: int, device: torch.device) -> Tensor:
    """Odd, and small enough that a product with a seed fits in 64 bits."""
    return (torch.randint(2 ** (BITS - 1), (count,), generator=torch.Generator().manual_seed(layer)) | 1).to(device)
