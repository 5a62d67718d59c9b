"""Choosing the samples that each worker trains on at each step."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class SamplePool:
    """The samples of a task. Each array has one entry for each sample."""

    loss_terms: np.ndarray  # how many terms it adds to the loss, which is the mean over the global batch's terms
    weights: np.ndarray | None = None  # its relative frequency; with None, every sample is drawn once an epoch
    groups: np.ndarray | None = None  # used with `weights`: where possible, a batch comes from one group


@dataclass(frozen=True)
class Sampler:
    """Cuts shuffled epochs into global batches, which depend only on the seed and the step."""

    pool: SamplePool
    batch: int
    micro_batch: int
    workers: int
    seed: int
    _cached_epochs: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def accumulation_steps(self) -> int:
        """The number of micro-batches that each worker runs in one optimiser step."""
        return math.ceil(self.batch / (self.workers * self.micro_batch))

    def global_batch(self, step: int) -> np.ndarray:
        """Return the indices of a step's samples, over all workers."""
        return self._samples(step * self.batch, self.batch)

    def epoch_from(self, step: int) -> np.ndarray:
        """Return one epoch's worth of sample indices, in the order in which they are used from this step on."""
        return self._samples(step * self.batch, self._epoch_length)

    def local_batch(self, step: int, rank: int, micro_step: int) -> np.ndarray:
        """Return the sample indices of one micro-batch. It may be empty, if the global batch is too small to divide."""
        parts = np.array_split(self.global_batch(step), self.workers * self.accumulation_steps)
        return parts[micro_step * self.workers + rank]

    @property
    def _epoch_length(self) -> int:
        count = len(self.pool.loss_terms)
        return count if self.pool.weights is None else math.ceil(count / self.batch) * self.batch

    def _samples(self, first: int, count: int) -> np.ndarray:
        epochs, offsets = np.divmod(first + np.arange(count), self._epoch_length)
        return np.concatenate([self._epoch(int(epoch))[offsets[epochs == epoch]] for epoch in np.unique(epochs)])

    def _epoch(self, epoch: int) -> np.ndarray:
        if epoch not in self._cached_epochs:
            for old in list(self._cached_epochs)[:-1]:
                del self._cached_epochs[old]
            self._cached_epochs[epoch] = self._draw_epoch(np.random.default_rng([self.seed, epoch]))
        return self._cached_epochs[epoch]

    def _draw_epoch(self, rng: np.random.Generator) -> np.ndarray:
        order = rng.permutation(len(self.pool.loss_terms))
        if self.pool.weights is None:
            return order
        # Systematic sampling gives each sample its expected count to within one. Independent draws would skip many.
        ends = np.cumsum(self.pool.weights[order])
        points = (np.arange(self._epoch_length) + rng.random()) / self._epoch_length * ends[-1]
        order = rng.permutation(order[np.searchsorted(ends, points)])
        if self.pool.groups is not None:
            order = order[np.argsort(self.pool.groups[order], kind="stable")]
        return rng.permutation(order.reshape(-1, self.batch)).ravel()
