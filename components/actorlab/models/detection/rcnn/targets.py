"""What each anchor and proposal should predict."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_area, box_iou

FOREGROUND, BACKGROUND, UNUSED = 1, 0, -1
COMPANION_IOU = 0.5


class PictureLabels(NamedTuple):
    """One picture's boxes, in pixels."""

    people: Tensor
    ignored: Tensor
    seed: int | None = None  # of the anchors and proposals that are drawn; None uses torch's global generator

    def hides(self, boxes: Tensor) -> Tensor:
        """Which boxes lie mostly in an ignore region."""
        corners = torch.maximum(boxes[:, None, :2], self.ignored[:, :2])
        sides = (torch.minimum(boxes[:, None, 2:], self.ignored[:, 2:]) - corners).clamp(min=0)
        return (sides.prod(2) > box_area(boxes)[:, None] / 2).any(1)


class SetTargets(NamedTuple):
    present: Tensor  # bool (proposals, instances): whether the slot holds a person
    people: Tensor  # (proposals, instances, 4): that person's box
    counted: Tensor  # bool (proposals,): false for background inside an ignore region

    @property
    def labels(self) -> Tensor:
        """By the first slot."""
        return torch.where(self.counted, self.present[:, 0].long(), UNUSED)


def set_targets(proposals: Tensor, truth: PictureLabels, instances: int, threshold: float) -> SetTargets:
    """Each proposal takes the people that it overlaps most.

    Only the first must reach the stage's `threshold`. If the others had to as well, late stages, whose proposals
    fit one person tightly, would never see a set.
    """
    people = torch.cat([truth.people, proposals.new_zeros(instances, 4)])  # so that there are always enough
    overlaps, chosen = box_iou(proposals, people).nan_to_num().topk(instances, dim=1)
    present = (overlaps >= COMPANION_IOU) & (overlaps[:, :1] >= threshold)
    boxes = torch.where(present[..., None], people[chosen], proposals[:, None])
    return SetTargets(present, boxes, present[:, 0] | ~truth.hides(proposals))


def subsample_labels(labels: Tensor, count: int, seed: int | None = None) -> Tensor:
    """The positions of up to `count` random labels, of which at most half are foreground."""
    chosen = labels.new_empty(0)
    generator = None if seed is None else torch.Generator(labels.device).manual_seed(seed)
    for label, limit in ((FOREGROUND, count // 2), (BACKGROUND, count)):
        places = (labels == label).nonzero()[:, 0]
        luck = torch.rand(len(places), generator=generator, device=labels.device)
        luckiest = luck.topk(min(len(places), limit - len(chosen))).indices
        chosen = torch.cat([chosen, places[luckiest]])
    return chosen


# JOINED: Boxes as offsets from other boxes.


class SetBoxCoder:
    """torchvision's coding, for sets: each of N references has K boxes."""

    def __init__(self, weights: tuple[float, float, float, float], plus_one: bool) -> None:
        """With `plus_one`, a reference's last pixel counts towards its width, as CrowdDet's weights expect."""
        self._coder, self._plus_one = BoxCoder(weights), plus_one

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        repeated = self._widened(references).repeat_interleave(boxes.shape[1], dim=0)
        return self._coder.encode_single(boxes.flatten(0, 1), repeated).view_as(boxes)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        return self._coder.decode_single(deltas.flatten(1), self._widened(references)).view_as(deltas)

    def _widened(self, references: Tensor) -> Tensor:
        return references + references.new_tensor([0, 0, 1, 1]) if self._plus_one else references
