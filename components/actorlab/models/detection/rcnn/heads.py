"""Set prediction, as in CrowdDet: a head that predicts several people for each proposal, its EMD loss, and Set NMS."""

import math
from itertools import count, permutations
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.ops import box_iou, roi_align
from torchvision.ops.poolers import LevelMapper

from actorlab.models.detection.rcnn.settings import NetworkSettings

OUTPUTS = 6  # the logits of background and person, and four deltas; the logits of any other classes follow
REFINE_REPEATS = 4  # the refine module reads each of a prediction's five numbers this many times
TEACHER_ACCURACY, TEMPERATURE = 0.99, 20
# The probability that the softened teacher gives to the wrong one of two classes: 0.488.
TEACHER_ERROR = 1 / (1 + math.exp((2 * TEACHER_ACCURACY - 1) / TEMPERATURE))
IOU_BLOCK_ROWS = 256  # small enough for the IoU matrix to stay in the processor's cache


class SetPredictions(NamedTuple):
    """The set of boxes that a head predicts for each proposal."""

    logits: Tensor  # (proposals, instances, 2)
    deltas: Tensor  # (proposals, instances, 4), always relative to the proposal

    @property
    def scores(self) -> Tensor:
        """The probability that each prediction is a person, as (proposals, instances)."""
        return self.logits.softmax(2)[..., 1]


class SetHead(nn.Module):
    """The box head of one cascade stage, with CrowdDet's optional refine module."""

    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.trunk = TwoMLPHead(settings.channels * settings.pool_size**2, settings.hidden)
        self.first = _predictors(settings)
        self.refiner = nn.Linear(settings.hidden + 5 * REFINE_REPEATS, settings.hidden) if settings.refine else None
        self.refined = _predictors(settings) if settings.refine else nn.ModuleList()
        for layer in filter(None, (self.trunk.fc6, self.trunk.fc7, self.refiner)):
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor) -> list[SetPredictions]:
        """Predict sets from pooled features of (proposals, channels, pool_size, pool_size).

        Returns the first prediction and, with the refine module, a second. The last one is the stage's output.
        """
        features = self.trunk(pooled)[:, None].expand(-1, len(self.first), -1)
        first = _predict(self.first, features)
        if self.refiner is None:
            return [first]
        prediction = torch.cat([first.deltas, first.scores[..., None]], dim=2).repeat(1, 1, REFINE_REPEATS)
        return [first, _predict(self.refined, self.refiner(torch.cat([features, prediction], dim=2)).relu())]


def pool_rois(levels: list[Tensor], proposals: list[Tensor], settings: NetworkSettings) -> Tensor:
    """Apply RoIAlign to each picture's proposals, each on the pyramid level that suits its size.

    Returns (proposals, channels, pool_size, pool_size), in the order of the proposals.
    """
    rois = torch.cat([nn.functional.pad(boxes, (1, 0), value=picture) for picture, boxes in enumerate(proposals)])
    finest, coarsest = (stride.bit_length() - 1 for stride in (settings.strides[0], settings.strides[-1]))
    level_ids = LevelMapper(finest, coarsest)(proposals)
    samples, aligned = (2, False) if settings.torchvision_geometry else (-1, True)
    pooled = [
        roi_align(level, rois[level_ids == number], settings.pool_size, 1 / stride, samples, aligned)
        for number, (level, stride) in enumerate(zip(levels, settings.strides, strict=True))
    ]
    return torch.cat(pooled).index_select(0, level_ids.argsort(stable=True).argsort())


def emd_loss(sets: SetPredictions, present: Tensor, deltas: Tensor, kd: float) -> Tensor:
    """Return each proposal's loss under the cheapest pairing of its predictions with its targets, as (proposals,).

    `present` is (proposals, instances), and `deltas` is (proposals, instances, 4).
    """
    predicted, target = torch.broadcast_tensors(sets.deltas[:, :, None], deltas[:, None])
    box_loss = functional.smooth_l1_loss(predicted, target, reduction="none")
    # (proposals, predictions, slots)
    costs = class_loss(sets.logits[:, :, None], present[:, None], kd) + box_loss.sum(3) * present[:, None]
    pairings = permutations(range(present.shape[1]))
    totals = [torch.stack([costs[:, n, slot] for n, slot in enumerate(pairing)]).sum(0) for pairing in pairings]
    return torch.stack(totals).min(0).values


def class_loss(logits: Tensor, present: Tensor, kd: float) -> Tensor:
    """Return (1 - kd) CE + kd KL(teacher, prediction) for logits of (..., 2): teacher-free knowledge distillation.

    The KL is a plain sum for each sample. The method's own code divides it by the number of classes and multiplies it
    by 100, which is mild for 100 classes but would almost erase the labels of two.
    """
    background, person = logits.log_softmax(-1).unbind(-1)
    right, wrong = torch.where(present, person, background), torch.where(present, background, person)
    teacher_right, teacher_wrong = 1 - TEACHER_ERROR, TEACHER_ERROR
    divergence = teacher_right * (math.log(teacher_right) - right) + teacher_wrong * (math.log(teacher_wrong) - wrong)
    return (1 - kd) * -right + kd * divergence


def undo_smoothing(scores: Tensor, kd: float) -> Tensor:
    """Rescale scores so that background is 0 again. KD trains it to score about kd / 2, like a faint person."""
    floor = kd * TEACHER_ERROR
    return ((scores - floor) / (1 - floor)).clamp(min=0)


def set_nms(boxes: Tensor, scores: Tensor, sets: Tensor, threshold: float) -> Tensor:
    """Apply NMS in which boxes of one set never suppress each other, and return the kept indices, best first.

    `boxes` is (boxes, 4), and `sets` holds each box's set id. A box is kept if no better kept box suppresses it.
    Applying that rule to all boxes at once settles one more link of every chain of overlaps, so a few rounds reach the
    result of the greedy algorithm.
    """
    order = scores.argsort(descending=True, stable=True)
    better, worse = _overlapping_pairs(boxes[order], threshold)
    different_sets = sets[order[better]] != sets[order[worse]]
    better, worse = better[different_sets], worse[different_sets]

    def changed(kept: Tensor, before: Tensor) -> Tensor:
        return (kept != before).sum() > 0

    def next_round(kept: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(kept).scatter_add(0, worse, kept[better]).eq(0).long(), kept.clone()

    state = torch.ones_like(order), torch.zeros_like(order)
    if torch.compiler.is_exporting():
        state = torch.while_loop(changed, next_round, state)
    else:  # in eager mode, torch.while_loop would compile its body first
        while changed(*state):
            state = next_round(*state)
    return order[state[0].bool()]


def _predictors(settings: NetworkSettings) -> nn.ModuleList:
    layers = [nn.Linear(settings.hidden, OUTPUTS + settings.other_classes) for _ in range(settings.instances)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.001)
        nn.init.zeros_(layer.bias)
    return nn.ModuleList(layers)


def _predict(predictors: nn.ModuleList, features: Tensor) -> SetPredictions:
    with torch.autocast(features.device.type, enabled=False):  # in bf16, scores would tie and boxes would jitter
        outputs = torch.stack([layer(features[:, n].float()) for n, layer in enumerate(predictors)], dim=1)
    logits = outputs[..., :2]
    if outputs.shape[2] > OUTPUTS:  # so that a person's score is their share of the softmax over all classes
        background = torch.cat([outputs[..., :1], outputs[..., OUTPUTS:]], dim=2).logsumexp(2)
        logits = torch.stack([background, outputs[..., 1]], dim=2)
    return SetPredictions(logits, outputs[..., 2:OUTPUTS])


def _overlapping_pairs(boxes: Tensor, threshold: float) -> tuple[Tensor, ...]:
    """Return the indices i and j of every pair with i < j whose IoU is above the threshold."""
    # An exported graph cannot loop over a number of blocks that depends on its input.
    blocks = [boxes] if torch.compiler.is_exporting() else boxes.split(IOU_BLOCK_ROWS)
    pairs = [
        (box_iou(block, boxes[first:]) > threshold).triu(1).nonzero() + first
        for block, first in zip(blocks, count(0, IOU_BLOCK_ROWS))
    ]
    return torch.cat(pairs).unbind(1)
