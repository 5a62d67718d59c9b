"""The region proposal network.

torchvision's own cannot be used, because it has no ignore regions and normalises its loss over the whole batch.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import box_iou, clip_boxes_to_image, nms, remove_small_boxes

from actorlab.models.detection.rcnn.settings import NetworkSettings
from actorlab.models.detection.rcnn.targets import (
    BACKGROUND,
    FOREGROUND,
    UNUSED,
    PictureLabels,
    SetBoxCoder,
    subsample_labels,
)

FOREGROUND_IOU, BACKGROUND_IOU, NMS_IOU = 0.7, 0.3, 0.7
SAMPLED_ANCHORS = 256
CANDIDATES_PER_PROPOSAL = 6
MIN_BOX_SIDE = 1.0
TORCHVISION_MIN_BOX_SIDE = 1e-3
IOU_BLOCK_PEOPLE = 64  # bounds the IoU matrix, which has a column for each of up to 300,000 anchors


class RegionProposalNetwork(nn.Module):
    """Scores and regresses anchors on every pyramid level, and proposes the best of them."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self._settings, self._anchors = settings, _anchor_generator(settings)
        self.head = RPNHead(settings.channels, len(self._anchors.cell_anchors[0]))
        self._coder = SetBoxCoder((1, 1, 1, 1), plus_one=False)

    def forward(
        self, levels: list[Tensor], size: tuple[int, int], truths: list[PictureLabels] | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Return each picture's proposals as (proposals, 4) in pixels, and the sum of the pictures' losses.

        `size` is the pictures' (height, width). The loss is 0 without `truths`.
        """
        logits, deltas = (
            torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in maps], dim=1).float()
            for maps, width in zip(self.head(levels), (1, 4), strict=True)
        )
        self._anchors.set_cell_anchors(torch.float32, logits.device)
        grids, strides = [level.shape[2:] for level in levels], [(n, n) for n in self._settings.anchor_strides]
        if self._settings.torchvision_geometry:  # it spreads an extra level's anchors over the padded picture
            (rows, columns), finest = grids[0], self._settings.strides[0]
            strides[-1] = (rows * finest // grids[-1][0], columns * finest // grids[-1][1])
        by_level = self._anchors.grid_anchors(grids, strides)
        anchors = torch.cat(by_level)
        outputs = list(zip(logits[..., 0], deltas, strict=True))
        loss = logits.new_zeros(())
        for output, truth in zip(outputs, truths or (), strict=False):
            loss = loss + self._loss(*output, anchors, truth)
        if self._settings.torchvision_geometry:
            return [self._propose_by_level(*output, by_level, size) for output in outputs], loss
        return [self._propose(*output, anchors) for output in outputs], loss

    @property
    def _max_proposals(self) -> int:
        return self._settings.proposals * (2 if self.training else 1)

    @torch.no_grad()
    def _propose(self, logits: Tensor, deltas: Tensor, anchors: Tensor) -> Tensor:
        """Propose boxes without clipping them, because a full-body box may extend past the picture."""
        boxes, scores = self._candidates(logits, deltas, anchors, CANDIDATES_PER_PROPOSAL * self._max_proposals)
        return boxes[_filter_and_nms(boxes, scores, MIN_BOX_SIDE)[: self._max_proposals]]

    @torch.no_grad()
    def _propose_by_level(self, logits: Tensor, deltas: Tensor, anchors: list[Tensor], size: tuple[int, int]) -> Tensor:
        """Propose as torchvision does: boxes are clipped to the picture, and NMS runs on each level separately."""
        counts, kept = [level.shape[0] for level in anchors], []
        for level in zip(logits.split(counts), deltas.split(counts), anchors, strict=True):
            boxes, scores = self._candidates(*level, self._max_proposals)
            rows = torch.cat([clip_boxes_to_image(boxes, size), scores[:, None]], dim=1)
            kept.append(rows[_filter_and_nms(rows[:, :4], scores, TORCHVISION_MIN_BOX_SIDE)])
        rows = torch.cat(kept)
        return rows[rows[:, 4].argsort(descending=True, stable=True)[: self._max_proposals], :4]

    def _candidates(self, logits: Tensor, deltas: Tensor, anchors: Tensor, count: int) -> tuple[Tensor, Tensor]:
        scores, best = logits.topk(min(logits.shape[0], count))
        return self._coder.decode(deltas[best, None], anchors[best])[:, 0], scores

    def _loss(self, logits: Tensor, deltas: Tensor, anchors: Tensor, truth: PictureLabels) -> Tensor:
        labels, nearest = anchor_labels(anchors, truth)
        sampled = subsample_labels(labels, SAMPLED_ANCHORS, truth.seed)
        foreground = sampled[labels[sampled] == FOREGROUND]
        target_deltas = self._coder.encode(truth.people[nearest[foreground], None], anchors[foreground])[:, 0]
        class_loss = functional.binary_cross_entropy_with_logits(
            logits[sampled], labels[sampled].float(), reduction="sum"
        )
        box_loss = functional.smooth_l1_loss(deltas[foreground], target_deltas, beta=1 / 9, reduction="sum")
        return (class_loss + box_loss) / max(1, len(sampled))


def anchor_labels(anchors: Tensor, truth: PictureLabels) -> tuple[Tensor, Tensor]:
    """Return each anchor's label and the index of the person that it overlaps most, both as (anchors,).

    Each person's best anchors are foreground, whatever their IoU.
    """
    overlap, nearest = anchors.new_zeros(len(anchors)), anchors.new_zeros(len(anchors), dtype=torch.long)
    is_best_anchor = torch.zeros_like(overlap, dtype=torch.bool)
    for first in range(0, len(truth.people), IOU_BLOCK_PEOPLE):
        ious = box_iou(truth.people[first : first + IOU_BLOCK_PEOPLE], anchors)
        is_best_anchor |= ((ious == ious.amax(1, keepdim=True)) & (ious > 0)).any(0)
        best, person = ious.max(0)
        overlap, nearest = torch.maximum(best, overlap), torch.where(best > overlap, first + person, nearest)
    labels = torch.where((overlap < BACKGROUND_IOU) & ~truth.is_ignored(anchors), BACKGROUND, UNUSED)
    return torch.where(is_best_anchor | (overlap >= FOREGROUND_IOU), FOREGROUND, labels), nearest


def _filter_and_nms(boxes: Tensor, scores: Tensor, smallest_side: float) -> Tensor:
    """Return the indices of the boxes that are large enough and that NMS keeps, best first."""
    large_enough = remove_small_boxes(boxes, smallest_side)
    return large_enough[nms(boxes[large_enough], scores[large_enough], NMS_IOU)]


def _anchor_generator(settings: NetworkSettings) -> AnchorGenerator:
    sizes = torch.tensor(settings.anchor_sizes).view(len(settings.anchor_strides), -1)
    generator = AnchorGenerator(sizes.tolist(), [settings.anchor_ratios] * len(sizes))
    if settings.crowddet_geometry:  # rounded at 32 pixels and then scaled, and centred 8 pixels in on every level
        ratios = torch.tensor(settings.anchor_ratios, dtype=torch.float32)
        widths = (32 / ratios.sqrt()).round()
        shapes = torch.stack([widths, (widths * ratios).round()], dim=1)
        half_sizes = [(shapes[:, None] * level[:, None] / 64).flatten(0, 1) for level in sizes]
        generator.cell_anchors = [8 + torch.cat([-half_size, half_size], dim=1) for half_size in half_sizes]
    return generator
