"""From pixels to a feature for each actor and each scene."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.contract import Backbone
from actorlab.models.action.batches import Crops, Features, Frames
from actorlab.models.action.context import GRID
from actorlab.models.action.settings import ActionSettings

# A crowd's crops go through the backbone in parts. That bounds memory when no gradients are kept.
PIXELS_AT_ONCE = {"cpu": 4_000_000, "cuda": 50_000_000}
COMPILED_PART = 16  # crops; smaller parts are powers of two as well, so five shapes serve any number of people


class Encoder(nn.Module):
    """It has no weights but the backbone's, so when that is frozen its answers can be kept."""

    def __init__(self, backbone: Backbone, settings: ActionSettings) -> None:
        super().__init__()
        self.backbone, self._settings = backbone, settings
        self.width = backbone.width * (1 + settings.centre)
        self._compiled: Callable[[Tensor], Tensor] | None = None
        self.train()

    def compile_for_training(self) -> None:
        """Validation, whose batches have many shapes, still runs the backbone as it is written."""
        torch.compiler.reset()  # or an earlier trial's shapes would count against its limit of eight
        self._compiled = torch.compile(self.backbone.forward, dynamic=False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self._settings.frozen)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):  # so a batch's makeup never changes a sample
                module.eval()
        return self

    def forward(self, inputs: Crops | Frames, people: int) -> Features:
        actors, scenes = [], []
        if isinstance(inputs, Crops):
            done = 0
            for clips in self._in_parts(inputs.clips):
                maps, among = self._maps(clips), max(0, people - done)
                done += clips.shape[0]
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

    def _in_parts(self, crops: Tensor) -> Sequence[Tensor]:
        if torch.compiler.is_exporting():  # a graph cannot loop over a number of parts that depends on its input
            return [crops]
        if not (self.training and torch.is_grad_enabled()):
            return crops.split(max(1, PIXELS_AT_ONCE[crops.device.type] // crops.shape[1:4].numel()))
        if not self._compiled:  # ZeRO 3's workers must run the backbone equally often
            return [crops]
        whole, rest = divmod(len(crops), COMPILED_PART)
        return crops.split([COMPILED_PART] * whole + [1 << bit for bit in range(rest.bit_length()) if rest >> bit & 1])

    def _maps(self, clips: Tensor) -> Tensor:
        maps = self._compiled(clips) if self._compiled and self.training else self.backbone(clips)
        return maps.float() if self._settings.temporal == "motion" else maps.mean(1, keepdim=True, dtype=torch.float32)

    def _pooled(self, maps: Tensor, rois: Tensor) -> Tensor:
        from torchvision.ops import roi_align  # here, so that flows that run no network do not wait for it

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
