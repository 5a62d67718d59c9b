"""Non-maximum suppression in which boxes of one set leave each other alone."""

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
    everyone = kept = torch.ones_like(order, dtype=torch.bool)
    while not (survivors := everyone.index_fill(0, worse[kept[better]], False)).equal(kept):
        kept = survivors
    return order[kept]


def _overlapping(boxes: Tensor, threshold: float) -> tuple[Tensor, ...]:
    """Each (i, j) with i < j that overlaps by more than the threshold."""
    blocks = [
        (box_iou(boxes[first : first + ROWS_AT_ONCE], boxes[first:]) > threshold).triu(1).nonzero() + first
        for first in range(0, max(1, len(boxes)), ROWS_AT_ONCE)
    ]
    return torch.cat(blocks).unbind(1)
