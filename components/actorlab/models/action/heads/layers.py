"""The layers that the heads are built from."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.models.action.batches import ActorIndex

SEED_BITS = 32


class AttentionBlock(nn.Module):
    """The non-local block of LFB and AIA, with which actors attend to the bank, the memory or each other.

    It computes `shortcut(q) + dropout(out(relu(layer_norm(attention(q, rows)))))`, and starts as the shortcut alone. If
    `attends` is false, the mean of the rows replaces attention. With `seconds`, the rows are that many equal groups in
    time, and each group gets a learned embedding.
    """

    def __init__(self, width: int, outputs: int, attends: bool = True, projects: bool = True, seconds: int = 0) -> None:
        super().__init__()
        self.query = linear(width, width) if attends else None
        self.key = linear(width, width) if attends else None
        self.value = linear(width, width)
        self.out = linear(width, outputs, std=0) if projects else nn.Identity()
        self.dropout = SeededDropout()
        self.shortcut = linear(width, outputs) if outputs != width else nn.Identity()
        self.key_times = nn.Parameter(torch.zeros(seconds, width)) if seconds else None
        self.value_times = nn.Parameter(torch.zeros(seconds, width)) if seconds else None

    def forward(self, actors: Tensor, rows: Tensor, actor_index: ActorIndex, visible: Tensor | None = None) -> Tensor:
        """Map `actors` of (people, width) to (people, outputs).

        `rows` is (clips, rows, width): everyone in a clip shares them, so they are projected once. `visible` is a mask
        of (clips, rows).
        """
        values = _add_time_embedding(self.value(rows), self.value_times)
        if self.query is None or self.key is None:
            attended = values.mean(1).index_select(0, actor_index.clips)
        else:
            queries, keys = (
                actor_index.to_padded(self.query(actors)),
                _add_time_embedding(self.key(rows), self.key_times),
            )
            mask = None if visible is None else visible[:, None]
            attended = functional.scaled_dot_product_attention(queries, keys, values, mask)[
                actor_index.clips, actor_index.slots
            ]
        attended = self.out(functional.layer_norm(attended, attended.shape[1:]).relu())
        return self.shortcut(actors) + self.dropout(attended, actor_index.person_seeds)


class SeededDropout(nn.Module):
    """Dropout whose mask for a person or a clip does not depend on the rest of the batch.

    Each row has a seed, so any micro-batch size and any number of workers train the same weights. A feature is dropped
    by a multiply-shift hash of the row's seed and a fixed random number for its column.
    """

    def __init__(self, rate: float = 0.2) -> None:
        super().__init__()
        self.rate, self.number = rate, 0

    def forward(self, features: Tensor, seeds: Tensor | None) -> Tensor:
        """Drop features. `seeds` has their leading axes and is below 2**32. With None, this is ordinary dropout."""
        if seeds is None or not (self.training and self.rate):
            return functional.dropout(features, self.rate, self.training)
        columns = _column_numbers(self.number, features.shape[seeds.ndim :].numel(), features.device)
        kept = ((seeds[..., None] | 1) * columns & (2**SEED_BITS - 1)) >= int(self.rate * 2**SEED_BITS)
        return features * kept.view(features.shape) / (1 - self.rate)


class MotionPooling(nn.Module):
    """Pools time into three values a channel: the mean, a learned temporal filter and the mean absolute deviation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # The filter is a polynomial in time, so it fits any number of frames. It starts as a linear trend.
        self.trend, self.bend = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        """Map (n, times, width) to (n, 3 x width)."""
        mean = features.mean(1, keepdim=True)
        change, time = features - mean, torch.linspace(-1, 1, features.shape[1], device=features.device)[:, None]
        filtered = (change * (self.trend * time + self.bend * time**2)).mean(1)
        return torch.cat([mean[:, 0], 2 * filtered, change.abs().mean(1)], dim=1)


class AttentivePooling(nn.Module):
    """Pools tokens by attention. Each head has a learned query, and averages its own share of the channels.

    It starts as the mean, so a standardiser can be fitted before it is trained.
    """

    MAX_HEADS = 16

    def __init__(self, width: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.zeros(math.gcd(width, self.MAX_HEADS), width))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (n, tokens, width) to (n, width)."""
        weights = functional.linear(functional.layer_norm(tokens, tokens.shape[2:]), self.queries).float().softmax(1)
        return (weights[..., None] * tokens.unflatten(2, (weights.shape[2], -1))).sum(1).flatten(1)


class Standardiser(nn.Module):
    """Gives each feature a mean of 0 and a standard deviation of 1, by fixed statistics.

    Motion features are several times smaller than appearance features, and would otherwise be learnt last.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        """Measure the statistics on features of (n, width)."""
        deviation, mean = torch.std_mean(features, dim=0, correction=0)
        self.mean, self.deviation = mean, deviation.clamp(min=0.01 * float(deviation.mean()) + 1e-6)

    def forward(self, features: Tensor) -> Tensor:
        """Standardise features of (n, width)."""
        return (features - self.mean) / self.deviation


def linear(inputs: int, outputs: int, std: float = 0.01) -> nn.Linear:
    """Build a linear layer with normally distributed weights and a zero bias."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


def number_dropouts(network: nn.Module) -> None:
    """Number a network's `SeededDropout` layers, so that no two of them drop the same columns."""
    for number, layer in enumerate(one for one in network.modules() if isinstance(one, SeededDropout)):
        layer.number = number


@cache
def _column_numbers(layer: int, count: int, device: torch.device) -> Tensor:
    """Draw each column's multiplier. It is odd, and small enough that its product with a seed fits in 64 bits."""
    return (torch.randint(2 ** (SEED_BITS - 1), (count,), generator=torch.Generator().manual_seed(layer)) | 1).to(
        device
    )


def _add_time_embedding(rows: Tensor, times: Tensor | None) -> Tensor:
    return (
        rows if times is None else (rows.unflatten(1, (len(times), -1)) + times[:, None].to(rows.dtype)).flatten(1, 2)
    )
