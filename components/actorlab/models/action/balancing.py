"""Drawing the clips of rare actions more often."""

import math

import numpy as np
import torch

STRICTNESS = 200  # what missing the ratio costs, against moving the weights


def imbalance(counts: np.ndarray, weights: np.ndarray) -> float:
    """How many times more often the commonest class is drawn than the rarest that occurs at all."""
    drawn = weights @ counts
    return float(drawn.max() / drawn[drawn > 0].min())


def balanced(counts: np.ndarray, weights: np.ndarray, ratio: float) -> np.ndarray:
    """Weights that stay close to the given ones, by KL divergence, and bring the imbalance to `ratio` or near it.

    `counts` is (samples, classes). Each class has a pull on the samples that it is in. A rare class that always comes
    with a common one could pull for ever, so no two samples end further apart than the classes began.
    """
    if (before := imbalance(counts, weights)) <= ratio:
        return weights
    table, bound = torch.tensor(counts[:, counts.any(axis=0)], dtype=torch.float32), math.log(before) / 2
    first = torch.tensor(weights / weights.sum(), dtype=torch.float32).log()
    pulls = torch.zeros(table.shape[1], requires_grad=True)
    search = torch.optim.LBFGS([pulls], max_iter=100, line_search_fn="strong_wolfe")

    def log_weights() -> torch.Tensor:
        return (first + bound * (table @ pulls / bound).tanh()).log_softmax(0)

    def cost() -> torch.Tensor:
        search.zero_grad()
        now = log_weights()
        drawn = (now.exp() @ table).log()
        excess = (drawn[:, None] - drawn - math.log(ratio)).relu()
        total = (now.exp() * (now - first)).sum() + STRICTNESS * excess.square().sum()
        total.backward()
        return total

    search.step(cost)
    return log_weights().detach().double().exp().numpy()
