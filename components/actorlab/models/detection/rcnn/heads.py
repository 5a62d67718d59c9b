"""One stage of the cascade: a set of people for each proposal."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.ops import roi_align
from torchvision.ops.poolers import LevelMapper

from actorlab.models.detection.rcnn.settings import NetworkSettings

OUTPUTS = 6  # the logits of background and person, and four deltas; the logits of any other classes follow
ECHOES = 4  # the refine module reads each of a prediction's five numbers this many times


class Sets(NamedTuple):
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

    def forward(self, pooled: Tensor) -> list[Sets]:
        """The first prediction and, with the refine module, the second. The last is the stage's answer."""
        features = self.trunk(pooled)[:, None].expand(-1, len(self.first), -1)
        first = _predict(self.first, features)
        if self.refiner is None:
            return [first]
        echo = torch.cat([first.deltas, first.scores[..., None]], dim=2).repeat(1, 1, ECHOES)
        return [first, _predict(self.refined, self.refiner(torch.cat([features, echo], dim=2)).relu())]


def pool(levels: list[Tensor], proposals: list[Tensor], settings: NetworkSettings) -> Tensor:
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


def _predict(predictors: nn.ModuleList, features: Tensor) -> Sets:
    with torch.autocast(features.device.type, enabled=False):  # in bf16, scores would tie and boxes would jitter
        outputs = torch.stack([layer(features[:, n].float()) for n, layer in enumerate(predictors)], dim=1)
    logits = outputs[..., :2]
    if outputs.shape[2] > OUTPUTS:  # so that a person's score is their share of the softmax over all classes
        background = torch.cat([outputs[..., :1], outputs[..., OUTPUTS:]], dim=2).logsumexp(2)
        logits = torch.stack([background, outputs[..., 1]], dim=2)
    return Sets(logits, outputs[..., 2:OUTPUTS])
