"""From pixels to a feature for each actor and each scene."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import roi_align

from actorlab.components.action.backbones.contract import Backbone
from actorlab.components.action.batches import Crops, Features, Frames
from actorlab.components.action.context import GRID
from actorlab.components.action.settings import ActionSettings
from actorlab.components.errors import UserError

# A crowd's crops go through the backbone in parts, which bounds memory when no gradients are kept.
CROPS_AT_ONCE = 32


class Encoder(nn.Module):
    """It has no weights but the backbone's, so when that is frozen its answers can be kept."""

    def __init__(self, backbone: Backbone, settings: ActionSettings) -> None:
        super().__init__()
        self.backbone, self._settings = backbone, settings
        self.width = backbone.width * (1 + settings.centre)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self._settings.frozen)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):  # so a batch's makeup never changes a sample
                module.eval()
        return self

    def forward(self, inputs: Crops | Frames, people: int) -> Features:
        actors, scenes = [], []
        if isinstance(inputs, Crops):
            # An exported graph cannot loop over a number of parts that depends on its input, nor can ZeRO 3's workers.
            at_once = torch.compiler.is_exporting() or (self.training and torch.is_grad_enabled())
            parts = [inputs.clips] if at_once else inputs.clips.split(CROPS_AT_ONCE)
            for number, clips in enumerate(parts):
                maps, among = self._maps(clips), max(0, people - number * CROPS_AT_ONCE)
                actors.append(self._with_centre(maps[:among].mean((2, 3)), maps[:among]))
                scenes.append(self._scene_of(maps[among:]))
        else:
            for clips, rois in zip(*inputs, strict=True):
                maps = self._maps(clips)
                if abs(clips.shape[3] / self.backbone.stride - maps.shape[3]) > 2:
                    found = f"{clips.shape[3]} pixels gave {maps.shape[3]} columns"
                    raise UserError(f"The backbone says that its stride is {self.backbone.stride}, but {found}.")
                actors.append(self._pooled(maps, rois))
                scenes.append(self._scene_of(maps))
        return Features(torch.cat(actors), torch.cat(scenes))

    def _maps(self, clips: Tensor) -> Tensor:
        maps = self.backbone(clips)
        return maps.float() if self._settings.temporal == "motion" else maps.mean(1, keepdim=True, dtype=torch.float32)

    def _pooled(self, maps: Tensor, rois: Tensor) -> Tensor:
        planes = maps.permute(0, 1, 4, 2, 3).flatten(1, 2)
        pooled = roi_align(planes, rois, GRID, 1 / self.backbone.stride, aligned=self._settings.roi_aligned)
        pooled = pooled.unflatten(1, (maps.shape[1], -1))
        return self._with_centre(pooled.amax((3, 4)), pooled.permute(0, 1, 3, 4, 2))

    def _scene_of(self, maps: Tensor) -> Tensor:
        if self._settings.scene == "transformer":
            return functional.adaptive_avg_pool2d(maps.mean(1).permute(0, 3, 1, 2), GRID).flatten(2).mT
        return self._with_centre(maps.mean((2, 3)), maps) if self._settings.scene == "concat" else maps[:, :0, 0, 0]

    def _with_centre(self, pooled: Tensor, maps: Tensor) -> Tensor:
        if not self._settings.centre:
            return pooled
        rows, columns = (slice(side // 3, side - side // 3) for side in maps.shape[2:4])
        return torch.cat([pooled, maps[:, :, rows, columns].mean((2, 3))], dim=2)
