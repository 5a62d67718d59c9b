"""The block with which an actor reads the bank, the memory or the other people."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.models.action.batches import Seating
from actorlab.models.action.dropout import SeededDropout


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

    def forward(self, actors: Tensor, rows: Tensor, seating: Seating, visible: Tensor | None = None) -> Tensor:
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
