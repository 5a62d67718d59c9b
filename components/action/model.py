"""Context-Aware RCNN: each actor's own crop, beside the scene, through one backbone."""

import torch
from pydantic import Field
from torch import nn

from actorlab.components.action.inflated import BackboneSettings, InflatedResNet
from actorlab.components.section import Section

# A crowd's crops go through the backbone in parts, which bounds memory when no gradients are kept.
CROPS_AT_ONCE = 32


class ActionSettings(Section):
    backbone: BackboneSettings = BackboneSettings()
    scene: bool = Field(True, description="Join the whole scene's feature to each actor's")
    dropout: float = Field(0.3, ge=0, lt=1, description="Before the classifier")
    backbone_lr: float = Field(0.1, gt=0, description="The backbone's share of train.lr")
    max_people: int = Field(16, ge=1, description="A training clip uses at most this many, drawn anew each time")


class ContextAwareRCNN(nn.Module):
    def __init__(self, settings: ActionSettings, frames: int, classes: int, download: bool) -> None:
        super().__init__()
        self.scene = settings.scene
        self.backbone = InflatedResNet(settings.backbone, frames, download)
        self.dropout = nn.Dropout(settings.dropout)
        self.classifier = nn.Linear(self.backbone.width * (2 if settings.scene else 1), classes)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, crops: torch.Tensor, actor_crops: torch.Tensor, scene_crops: torch.Tensor) -> torch.Tensor:
        """Logits of (people, classes). The two index tensors say which of `crops` are each person's."""
        features = torch.cat([self.backbone(part) for part in crops.split(CROPS_AT_ONCE)])
        sources = (actor_crops, scene_crops) if self.scene else (actor_crops,)
        # Unlike features[rows], index_select sums its gradient in a fixed order on the CPU.
        joined = torch.cat([features.index_select(0, rows) for rows in sources], dim=1)
        with torch.autocast(crops.device.type, enabled=False):  # in bf16, many scores would tie
            return self.classifier(self.dropout(joined.float()))
