"""One stage of the cascade: a set of people for each proposal."""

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
ECHOES = 4  # the refine module reads each of a prediction's five numbers this many times


class SetPredictions(NamedTuple):
    logits: Tensor  # (proposals, instances, 2)
    deltas: Tensor  # (proposals, instances, 4), always from the proposal

    @property
    def scores(self) -> Tensor:
        return self.logits.softmax(2)[..., 1]


class SetHead(nn.Module):
    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        self.trunk = TwoMLPHead(settings.channels * settings.pool_size**2, settings.hidden)
        self.first = _predictors(settings)
        self.refiner = nn.Linear(settings.hidden + 5 * ECHOES, settings.hidden) if settings.refine else None
        self.refined = _predictors(settings) if settings.refine else nn.ModuleList()
        for layer in filter(None, (self.trunk.fc6, self.trunk.fc7, self.refiner)):
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor) -> list[SetPredictions]:
        """The first prediction and, with the refine module, the second. The last is the stage's answer."""
        features = self.trunk(pooled)[:, None].expand(-1, len(self.first), -1)
        first = _predict(self.first, features)
        if self.refiner is None:
            return [first]
        echo = torch.cat([first.deltas, first.scores[..., None]], dim=2).repeat(1, 1, ECHOES)
        return [first, _predict(self.refined, self.refiner(torch.cat([features, echo], dim=2)).relu())]


def pool_rois(levels: list[Tensor], proposals: list[Tensor], settings: NetworkSettings) -> Tensor:
    """RoIAlign of each picture's proposals, each from the level that suits its size."""
    rois = torch.cat([nn.functional.pad(boxes, (1, 0), value=picture) for picture, boxes in enumerate(proposals)])
    finest, coarsest = (stride.bit_length() - 1 for stride in (settings.strides[0], settings.strides[-1]))
    level_of = LevelMapper(finest, coarsest)(proposals)
    samples, aligned = (2, False) if settings.torchvision_geometry else (-1, True)
    pooled = [
        roi_align(level, rois[level_of == number], settings.pool_size, 1 / stride, samples, aligned)
        for number, (level, stride) in enumerate(zip(levels, settings.strides, strict=True))
    ]
    return torch.cat(pooled).index_select(0, level_of.argsort(stable=True).argsort())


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


# JOINED: The EMD loss of a set prediction, with teacher-free KD regularisation on its class logits.

TEACHER_ACCURACY, TEMPERATURE = 0.99, 20
# What the softened teacher gives the wrong one of two classes: 0.488.
TEACHER_DOUBT = 1 / (1 + math.exp((2 * TEACHER_ACCURACY - 1) / TEMPERATURE))


def class_loss(logits: Tensor, present: Tensor, kd: float) -> Tensor:
    """(1 - kd) CE + kd KL(teacher, prediction), for logits of (..., 2).

    The KL is a plain sum for each sample. KD's own code divides it by the number of classes and multiplies it by
    100, which is mild for 100 classes but would all but erase the labels of two.
    """
    background, person = logits.log_softmax(-1).unbind(-1)
    right, wrong = torch.where(present, person, background), torch.where(present, background, person)
    sure, doubt = 1 - TEACHER_DOUBT, TEACHER_DOUBT
    divergence = sure * (math.log(sure) - right) + doubt * (math.log(doubt) - wrong)
    return (1 - kd) * -right + kd * divergence


def without_smoothing(scores: Tensor, kd: float) -> Tensor:
    """KD teaches background to score about kd / 2, which would pass for a faint person. This moves it back to 0."""
    floor = kd * TEACHER_DOUBT
    return ((scores - floor) / (1 - floor)).clamp(min=0)


def emd_loss(sets: SetPredictions, present: Tensor, deltas: Tensor, kd: float) -> Tensor:
    """For each proposal, the cost of the cheapest way to pair its predictions with its slots."""
    guessed, wanted = torch.broadcast_tensors(sets.deltas[:, :, None], deltas[:, None])
    misfit = functional.smooth_l1_loss(guessed, wanted, reduction="none")
    # (proposals, predictions, slots)
    costs = class_loss(sets.logits[:, :, None], present[:, None], kd) + misfit.sum(3) * present[:, None]
    pairings = permutations(range(present.shape[1]))
    totals = [torch.stack([costs[:, n, slot] for n, slot in enumerate(pairing)]).sum(0) for pairing in pairings]
    return torch.stack(totals).min(0).values


# JOINED: Non-maximum suppression in which boxes of one set leave each other alone.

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
