"""Which samples each worker sees at each step."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Sampler:
    """Shuffled epochs, cut into global batches that depend on the seed and the step alone."""

    samples: int
    batch: int
    micro_batch: int
    workers: int
    seed: int

    @property
    def passes(self) -> int:
        """Forward passes that each worker makes in a step."""
        return math.ceil(self.batch / (self.workers * self.micro_batch))

    def global_batch(self, step: int) -> np.ndarray:
        epochs, places = np.divmod(step * self.batch + np.arange(self.batch), self.samples)
        return np.concatenate(
            [_shuffled(self.samples, self.seed, int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
        )

    def share(self, step: int, rank: int, forward_pass: int) -> np.ndarray:
        """One micro-batch. It is empty where the batch has fewer samples than there are passes to fill."""
        shares = np.array_split(self.global_batch(step), self.workers * self.passes)
        return shares[forward_pass * self.workers + rank]


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
