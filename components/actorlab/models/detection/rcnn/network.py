"""The Cascade R-CNN network, with set prediction in every stage.

A proposal stays one region throughout the cascade. Each stage predicts a set of people for it, and the set's most
confident box becomes the region of the next stage. The last stage's set is the output.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image

from actorlab.models.detection.rcnn.backbone import FeaturePyramid, ImageBackbone
from actorlab.models.detection.rcnn.heads import (
    SetHead,
    SetPredictions,
    emd_loss,
    pool_rois,
    set_nms,
    undo_smoothing,
)
from actorlab.models.detection.rcnn.rpn import MIN_BOX_SIDE, RegionProposalNetwork
from actorlab.models.detection.rcnn.settings import NetworkSettings
from actorlab.models.detection.rcnn.targets import PictureLabels, SetBoxCoder, SetTargets, set_targets, subsample_labels


class CascadeStage(NamedTuple):
    """The training parameters of one stage of the cascade."""

    iou: float  # the IoU at which a proposal is foreground
    precision: float  # its deltas are this many times finer than the first stage's
    loss_weight: float


STAGES = (CascadeStage(0.5, 1, 1), CascadeStage(0.6, 2, 0.5), CascadeStage(0.7, 3, 0.25))


class CascadeRCNN(nn.Module):
    """A backbone, a feature pyramid, a region proposal network and a cascade of set heads."""

    def __init__(self, settings: NetworkSettings, download: bool) -> None:
        """Pass `download=False` to skip the backbone's pretrained weights when others are about to be loaded."""
        super().__init__()
        self.settings = settings
        self.backbone = ImageBackbone(settings, download)
        self.pyramid = FeaturePyramid(self.backbone.widths, settings)
        self.rpn = RegionProposalNetwork(settings)
        self.heads = nn.ModuleList(SetHead(settings) for _ in range(settings.stages))
        self._coders = [
            SetBoxCoder((10 * n, 10 * n, 5 * n, 5 * n), settings.crowddet_geometry)
            for _, n, _ in STAGES[: settings.stages]
        ]

    def forward(self, pictures: Tensor, truths: list[PictureLabels]) -> Tensor:
        """Return the sum of the pictures' losses. `pictures` is uint8 RGB of (pictures, height, width, 3)."""
        levels, proposals, loss = self._features_and_proposals(pictures, truths)
        proposals = [self._sample(boxes, truth) for boxes, truth in zip(proposals, truths, strict=True)]
        counts = [len(boxes) for boxes in proposals]
        for head, coder, stage in zip(self.heads, self._coders, STAGES, strict=False):
            targets = [self._targets(boxes, truth, stage) for boxes, truth in zip(proposals, truths, strict=True)]
            regions, present = torch.cat(proposals), torch.cat([one.present for one in targets])
            deltas = coder.encode(torch.cat([one.people for one in targets]), regions)
            loss_weights = torch.cat([one.counted / one.counted.sum().clamp(min=1) for one in targets])
            predictions = head(pool_rois(levels, proposals, self.settings))
            for sets in predictions:
                losses = emd_loss(sets, present, deltas, self.settings.kd)
                loss = loss + stage.loss_weight * (losses * loss_weights).sum()
            proposals = list(_decode_sorted(predictions[-1], coder, regions)[0][:, 0].split(counts))
        return loss

    @torch.no_grad()
    def detect(self, pictures: Tensor, min_score: float | Tensor) -> list[Tensor]:
        """Return each picture's (people, 5) rows of a box in pixels and a score above `min_score`, best first."""
        levels, proposals, _ = self._features_and_proposals(pictures)
        counts, stage_scores = [boxes.shape[0] for boxes in proposals], []
        for head, coder in zip(self.heads, self._coders, strict=True):
            sets = head(pool_rois(levels, proposals, self.settings))[-1]
            boxes, scores = _decode_sorted(sets, coder, torch.cat(proposals))
            proposals = list(boxes[:, 0].split(counts))
            stage_scores.append(scores)
        if self.settings.torchvision_geometry:  # torchvision clips boxes before NMS
            boxes = clip_boxes_to_image(boxes, (pictures.shape[1], pictures.shape[2]))
        # A set has no order, so the stages' scores are averaged by rank: the best with the best.
        scores = undo_smoothing(torch.stack(stage_scores).mean(0), self.settings.kd)
        return [self._suppress(rows, min_score) for rows in torch.cat([boxes, scores[..., None]], dim=2).split(counts)]

    def _features_and_proposals(
        self, pictures: Tensor, truths: list[PictureLabels] | None = None
    ) -> tuple[list[Tensor], list[Tensor], Tensor]:
        levels = self.pyramid(self.backbone(pictures))
        proposals, loss = self.rpn(levels, (pictures.shape[1], pictures.shape[2]), truths)
        # Convert the levels once here, or RoIAlign would copy them at every stage.
        levels = levels[: len(self.settings.strides)]
        return [level.to(torch.float32, memory_format=torch.contiguous_format) for level in levels], proposals, loss

    def _sample(self, proposals: Tensor, truth: PictureLabels) -> Tensor:
        boxes = torch.cat([proposals, truth.people])
        return boxes[
            subsample_labels(self._targets(boxes, truth, STAGES[0]).labels, self.settings.sampled_proposals, truth.seed)
        ]

    def _targets(self, proposals: Tensor, truth: PictureLabels, stage: CascadeStage) -> SetTargets:
        return set_targets(proposals, truth, self.settings.instances, stage.iou)

    def _suppress(self, sets: Tensor, min_score: float | Tensor) -> Tensor:
        """Threshold one picture's sets of (proposals, instances, 5), and apply NMS."""
        proposal, instance = (sets[..., 4] > min_score).nonzero().unbind(1)
        rows = sets[proposal, instance]
        set_ids = proposal if self.settings.set_nms else torch.arange(rows.shape[0], device=rows.device)
        return rows[set_nms(rows[:, :4], rows[:, 4], set_ids, self.settings.nms_iou)]


@torch.no_grad()
def _decode_sorted(sets: SetPredictions, coder: SetBoxCoder, regions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the boxes (proposals, instances, 4) and their scores, with each set's most confident box first."""
    scores, order = sets.scores.sort(dim=1, descending=True, stable=True)
    boxes = coder.decode(sets.deltas, regions).gather(1, order[..., None].expand(-1, -1, 4))
    # RoIAlign is very slow on huge boxes, and a diverged network must still reach its loss for the loop to report it.
    corners = boxes.nan_to_num().clamp(-10_000, 10_000)
    return torch.cat([corners[..., :2], corners[..., 2:].maximum(corners[..., :2] + MIN_BOX_SIDE)], dim=2), scores
