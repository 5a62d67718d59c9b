"""Training targets: matching proposals to people, subsampling them, and encoding boxes as deltas."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_area, box_iou

FOREGROUND, BACKGROUND, UNUSED = 1, 0, -1
SET_MEMBER_IOU = 0.5


class PictureLabels(NamedTuple):
    """One picture's people and ignore regions, each as (boxes, 4) in pixels."""

    people: Tensor
    ignored: Tensor
    seed: int | None = None  # for sampling anchors and proposals; None uses torch's global generator

    def is_ignored(self, boxes: Tensor) -> Tensor:
        """Return a mask of the boxes that lie mostly inside an ignore region."""
        corners = torch.maximum(boxes[:, None, :2], self.ignored[:, :2])
        sides = (torch.minimum(boxes[:, None, 2:], self.ignored[:, 2:]) - corners).clamp(min=0)
        return (sides.prod(2) > box_area(boxes)[:, None] / 2).any(1)


class SetTargets(NamedTuple):
    """The set of people that each proposal should predict."""

    present: Tensor  # bool (proposals, instances): whether the slot holds a person
    people: Tensor  # (proposals, instances, 4): that person's box
    counted: Tensor  # bool (proposals,): false for background inside an ignore region

    @property
    def labels(self) -> Tensor:
        """Each proposal's label for subsampling, taken from its first slot: FOREGROUND, BACKGROUND or UNUSED."""
        return torch.where(self.counted, self.present[:, 0].long(), UNUSED)


def set_targets(proposals: Tensor, truth: PictureLabels, instances: int, threshold: float) -> SetTargets:
    """Match each of the (proposals, 4) boxes to the `instances` people that it overlaps most.

    Only the first person must reach the stage's IoU `threshold`. If the others had to as well, the late stages, whose
    proposals fit one person tightly, would never be trained on a set.
    """
    people = torch.cat([truth.people, proposals.new_zeros(instances, 4)])  # padded, so that topk has enough
    overlaps, chosen = box_iou(proposals, people).nan_to_num().topk(instances, dim=1)
    present = (overlaps >= SET_MEMBER_IOU) & (overlaps[:, :1] >= threshold)
    boxes = torch.where(present[..., None], people[chosen], proposals[:, None])
    return SetTargets(present, boxes, present[:, 0] | ~truth.is_ignored(proposals))


def subsample_labels(labels: Tensor, count: int, seed: int | None = None) -> Tensor:
    """Return the indices of up to `count` random labels, of which at most half are foreground."""
    chosen = labels.new_empty(0)
    generator = None if seed is None else torch.Generator(labels.device).manual_seed(seed)
    for label, limit in ((FOREGROUND, count // 2), (BACKGROUND, count)):
        indices = (labels == label).nonzero()[:, 0]
        keys = torch.rand(len(indices), generator=generator, device=labels.device)
        drawn = keys.topk(min(len(indices), limit - len(chosen))).indices
        chosen = torch.cat([chosen, indices[drawn]])
    return chosen


class SetBoxCoder:
    """torchvision's box coder, extended to sets: each of N reference boxes has K boxes."""

    def __init__(self, weights: tuple[float, float, float, float], plus_one: bool) -> None:
        """With `plus_one`, a reference's last pixel counts towards its width, as CrowdDet's weights expect."""
        self._coder, self._plus_one = BoxCoder(weights), plus_one

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        """Encode boxes of (N, K, 4) as deltas of the same shape, relative to references of (N, 4)."""
        repeated = self._widened(references).repeat_interleave(boxes.shape[1], dim=0)
        return self._coder.encode_single(boxes.flatten(0, 1), repeated).view_as(boxes)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Decode deltas of (N, K, 4) into boxes of the same shape, relative to references of (N, 4)."""
        return self._coder.decode_single(deltas.flatten(1), self._widened(references)).view_as(deltas)

    def _widened(self, references: Tensor) -> Tensor:
        return references + references.new_tensor([0, 0, 1, 1]) if self._plus_one else references
