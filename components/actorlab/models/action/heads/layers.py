"""The block with which an actor reads the bank, the memory or the other people."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.models.action.batches import ActorIndex


def linear(inputs: int, outputs: int, std: float = 0.01) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


class ReadingBlock(nn.Module):
    """out = shortcut(q) + dropout(out(relu(LN(what q reads)))). It starts as the shortcut alone."""

    def __init__(self, width: int, outputs: int, attends: bool = True, projects: bool = True, seconds: int = 0) -> None:
        """Unless it `attends`, it reads the mean. With `seconds`, the rows are that many equal runs in time."""
        super().__init__()
        self.query = linear(width, width) if attends else None
        self.key = linear(width, width) if attends else None
        self.value = linear(width, width)
        self.out = linear(width, outputs, std=0) if projects else nn.Identity()
        self.dropout = SeededDropout()
        self.shortcut = linear(width, outputs) if outputs != width else nn.Identity()
        self.key_times = nn.Parameter(torch.zeros(seconds, width)) if seconds else None
        self.value_times = nn.Parameter(torch.zeros(seconds, width)) if seconds else None

    def forward(self, actors: Tensor, rows: Tensor, seating: ActorIndex, visible: Tensor | None = None) -> Tensor:
        """`rows` is (clips, rows, width): everyone in a clip shares them, so they are projected once."""
        values = _timed(self.value(rows), self.value_times)
        if self.query is None or self.key is None:
            read = values.mean(1).index_select(0, seating.clips)
        else:
            queries, keys = seating.spread(self.query(actors)), _timed(self.key(rows), self.key_times)
            mask = None if visible is None else visible[:, None]
            read = functional.scaled_dot_product_attention(queries, keys, values, mask)[seating.clips, seating.seats]
        read = self.out(functional.layer_norm(read, read.shape[1:]).relu())
        return self.shortcut(actors) + self.dropout(read, seating.person_seeds)


def _timed(rows: Tensor, times: Tensor | None) -> Tensor:
    return (
        rows if times is None else (rows.unflatten(1, (len(times), -1)) + times[:, None].to(rows.dtype)).flatten(1, 2)
    )


# JOINED: Dropout whose mask for a person or a clip does not depend on what else is in the batch.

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
