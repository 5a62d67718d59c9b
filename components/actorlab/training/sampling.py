"""Which samples each worker sees at each step."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class SamplePool:
    """A task's samples. Each array has an entry for every one."""

    loss_terms: np.ndarray  # how many terms it adds to the loss, which is averaged over those of the global batch
    weights: np.ndarray | None = None  # how often it is drawn, relative to the others; None: once an epoch
    groups: np.ndarray | None = None  # with weights: a batch is drawn from one group where it can be


@dataclass(frozen=True)
class Sampler:
    """Shuffled epochs, cut into global batches that depend on the seed and the step alone."""

    pool: SamplePool
    batch: int
    micro_batch: int
    workers: int
    seed: int
    _recent: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def passes(self) -> int:
        """Forward passes that each worker makes in a step."""
        return math.ceil(self.batch / (self.workers * self.micro_batch))

    def global_batch(self, step: int) -> np.ndarray:
        return self._samples(step * self.batch, self.batch)

    def epoch_from(self, step: int) -> np.ndarray:
        """As many samples as an epoch has, in the order in which they come from this step on."""
        return self._samples(step * self.batch, self._epoch_length)

    def share(self, step: int, rank: int, forward_pass: int) -> np.ndarray:
        """One micro-batch. It is empty where the batch has fewer samples than there are passes to fill."""
        shares = np.array_split(self.global_batch(step), self.workers * self.passes)
        return shares[forward_pass * self.workers + rank]

    @property
    def _epoch_length(self) -> int:
        count = len(self.pool.loss_terms)
        return count if self.pool.weights is None else math.ceil(count / self.batch) * self.batch

    def _samples(self, first: int, count: int) -> np.ndarray:
        epochs, places = np.divmod(first + np.arange(count), self._epoch_length)
        return np.concatenate([self._epoch(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)])

    def _epoch(self, epoch: int) -> np.ndarray:
        if epoch not in self._recent:
            for old in list(self._recent)[:-1]:
                del self._recent[old]
            self._recent[epoch] = self._draw(np.random.default_rng([self.seed, epoch]))
        return self._recent[epoch]

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        order = rng.permutation(len(self.pool.loss_terms))
        if self.pool.weights is None:
            return order
        # Evenly spaced picks give each sample its due to within one, where independent draws would skip many.
        ends = np.cumsum(self.pool.weights[order])
        picks = (np.arange(self._epoch_length) + rng.random()) / self._epoch_length * ends[-1]
        order = rng.permutation(order[np.searchsorted(ends, picks)])
        if self.pool.groups is not None:
            order = order[np.argsort(self.pool.groups[order], kind="stable")]
        return rng.permutation(order.reshape(-1, self.batch)).ravel()
