"""The region proposal network. torchvision's own knows no ignore regions, and mixes the losses of a batch."""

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
SMALLEST_SIDE = 1.0
TORCHVISION_SMALLEST_SIDE = 1e-3
PEOPLE_AT_ONCE = 64  # bounds the table of overlaps, which has a column for each of up to 300,000 anchors


class RegionProposalNetwork(nn.Module):
    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self._settings, self._anchors = settings, _anchor_generator(settings)
        self.head = RPNHead(settings.channels, len(self._anchors.cell_anchors[0]))
        self._coder = SetBoxCoder((1, 1, 1, 1), plus_one=False)

    def forward(
        self, levels: list[Tensor], size: tuple[int, int], truths: list[PictureLabels] | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Each picture's proposals and, given the truth, the sum of the pictures' losses. `size` is (height, width)."""
        logits, deltas = (
            torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in maps], dim=1).float()
            for maps, width in zip(self.head(levels), (1, 4), strict=True)
        )
        self._anchors.set_cell_anchors(torch.float32, logits.device)
        grids, strides = [level.shape[2:] for level in levels], [(n, n) for n in self._settings.anchor_strides]
        if self._settings.torchvision_geometry:  # which spreads an extra level's anchors over the padded picture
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
    def _wanted(self) -> int:
        return self._settings.proposals * (2 if self.training else 1)

    @torch.no_grad()
    def _propose(self, logits: Tensor, deltas: Tensor, anchors: Tensor) -> Tensor:
        """Not clipped, because a full-body box may reach past the picture."""
        boxes, scores = self._candidates(logits, deltas, anchors, CANDIDATES_PER_PROPOSAL * self._wanted)
        return boxes[_survivors(boxes, scores, SMALLEST_SIDE)[: self._wanted]]

    @torch.no_grad()
    def _propose_by_level(self, logits: Tensor, deltas: Tensor, anchors: list[Tensor], size: tuple[int, int]) -> Tensor:
        """As torchvision does: each level's best boxes are clipped to the picture, and suppress only each other."""
        counts, kept = [level.shape[0] for level in anchors], []
        for level in zip(logits.split(counts), deltas.split(counts), anchors, strict=True):
            boxes, scores = self._candidates(*level, self._wanted)
            rows = torch.cat([clip_boxes_to_image(boxes, size), scores[:, None]], dim=1)
            kept.append(rows[_survivors(rows[:, :4], scores, TORCHVISION_SMALLEST_SIDE)])
        rows = torch.cat(kept)
        return rows[rows[:, 4].argsort(descending=True, stable=True)[: self._wanted], :4]

    def _candidates(self, logits: Tensor, deltas: Tensor, anchors: Tensor, count: int) -> tuple[Tensor, Tensor]:
        scores, best = logits.topk(min(logits.shape[0], count))
        return self._coder.decode(deltas[best, None], anchors[best])[:, 0], scores

    def _loss(self, logits: Tensor, deltas: Tensor, anchors: Tensor, truth: PictureLabels) -> Tensor:
        labels, nearest = anchor_labels(anchors, truth)
        drawn = subsample_labels(labels, SAMPLED_ANCHORS, truth.seed)
        right = drawn[labels[drawn] == FOREGROUND]
        wanted = self._coder.encode(truth.people[nearest[right], None], anchors[right])[:, 0]
        class_loss = functional.binary_cross_entropy_with_logits(logits[drawn], labels[drawn].float(), reduction="sum")
        box_loss = functional.smooth_l1_loss(deltas[right], wanted, beta=1 / 9, reduction="sum")
        return (class_loss + box_loss) / max(1, len(drawn))


def _survivors(boxes: Tensor, scores: Tensor, smallest_side: float) -> Tensor:
    """The positions of the boxes that are large enough and that NMS keeps, best first."""
    sound = remove_small_boxes(boxes, smallest_side)
    return sound[nms(boxes[sound], scores[sound], NMS_IOU)]


def anchor_labels(anchors: Tensor, truth: PictureLabels) -> tuple[Tensor, Tensor]:
    """Each anchor's label, and the person that it overlaps most. Everyone's best anchors are foreground."""
    overlap, nearest = anchors.new_zeros(len(anchors)), anchors.new_zeros(len(anchors), dtype=torch.long)
    someones_best = torch.zeros_like(overlap, dtype=torch.bool)
    for first in range(0, len(truth.people), PEOPLE_AT_ONCE):
        table = box_iou(truth.people[first : first + PEOPLE_AT_ONCE], anchors)
        someones_best |= ((table == table.amax(1, keepdim=True)) & (table > 0)).any(0)
        best, person = table.max(0)
        overlap, nearest = torch.maximum(best, overlap), torch.where(best > overlap, first + person, nearest)
    labels = torch.where((overlap < BACKGROUND_IOU) & ~truth.hides(anchors), BACKGROUND, UNUSED)
    return torch.where(someones_best | (overlap >= FOREGROUND_IOU), FOREGROUND, labels), nearest


def _anchor_generator(settings: NetworkSettings) -> AnchorGenerator:
    sizes = torch.tensor(settings.anchor_sizes).view(len(settings.anchor_strides), -1)
    generator = AnchorGenerator(sizes.tolist(), [settings.anchor_ratios] * len(sizes))
    if settings.crowddet_geometry:  # rounded at 32 pixels and then scaled, and centred 8 pixels in on every level
        ratios = torch.tensor(settings.anchor_ratios, dtype=torch.float32)
        widths = (32 / ratios.sqrt()).round()
        shapes = torch.stack([widths, (widths * ratios).round()], dim=1)
        reaches = [(shapes[:, None] * level[:, None] / 64).flatten(0, 1) for level in sizes]
        generator.cell_anchors = [8 + torch.cat([-reach, reach], dim=1) for reach in reaches]
    return generator
