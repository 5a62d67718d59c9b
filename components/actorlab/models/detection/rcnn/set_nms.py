"""Non-maximum suppression in which boxes of one set leave each other alone."""

from itertools import count

import torch
from torch import Tensor
from torchvision.ops import box_iou

ROWS_AT_ONCE = 256  # so that the table of overlaps stays in the cache


def set_nms(boxes: Tensor, scores: Tensor, sets: Tensor, threshold: float) -> Tensor:
    """The positions of the boxes that greedy suppression keeps, best first.

    A box survives if no better survivor suppresses it. Applying that rule to all boxes at once settles one more
    link of every chain of overlaps, so a few rounds reach the greedy answer.
    """
    order = scores.argsort(descending=True, stable=True)
    better, worse = _overlapping(boxes[order], threshold)
    rivals = sets[order[better]] != sets[order[worse]]
    better, worse = better[rivals], worse[rivals]

    def unsettled(kept: Tensor, before: Tensor) -> Tensor:
        return (kept != before).sum() > 0

    def next_round(kept: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(kept).scatter_add(0, worse, kept[better]).eq(0).long(), kept.clone()

    rounds = torch.ones_like(order), torch.zeros_like(order)
    if torch.compiler.is_exporting():
        rounds = torch.while_loop(unsettled, next_round, rounds)
    else:  # where torch.while_loop would compile its body first
        while unsettled(*rounds):
            rounds = next_round(*rounds)
    return order[rounds[0].bool()]


def _overlapping(boxes: Tensor, threshold: float) -> tuple[Tensor, ...]:
    """Each (i, j) with i < j that overlaps by more than the threshold."""
    # An exported graph cannot loop over a number of blocks that depends on its input.
    blocks = [boxes] if torch.compiler.is_exporting() else boxes.split(ROWS_AT_ONCE)
    pairs = [
        (box_iou(block, boxes[first:]) > threshold).triu(1).nonzero() + first
        for block, first in zip(blocks, count(0, ROWS_AT_ONCE))
    ]
    return torch.cat(pairs).unbind(1)
