"""The detector's backbone, which can be any timm model, and the feature pyramid on top of it."""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import FeaturePyramidNetwork

from actorlab.core.errors import UserError
from actorlab.models.detection.rcnn.settings import NetworkSettings
from actorlab.models.pretrained import timm_feature_model


class ImageBackbone(nn.Module):
    """A timm model that returns one feature map for each stride of the settings.

    Batch-norm statistics stay fixed, because a worker holds too few pictures to estimate them.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, settings: NetworkSettings, download: bool) -> None:
        super().__init__()
        with torch.device("meta"):
            strides = timm_feature_model(settings.backbone).feature_info.reduction()
        # If the model has no feature map of a wanted stride, as with a ViT, the nearest one is resized.
        nearest = [
            min(range(len(strides)), key=lambda n: (abs(math.log2(strides[n] / wanted)), -n))
            for wanted in settings.strides
        ]
        taken = sorted(set(nearest))
        self.body = timm_feature_model(
            settings.backbone,
            pretrained=settings.pretrained and download,
            out_indices=[n - len(strides) for n in taken],
        )
        self._strides, self._sources = settings.strides, [taken.index(n) for n in nearest]
        self._multiple = (settings.strides if settings.torchvision_geometry else settings.anchor_strides)[-1]
        self.widths = [self.body.feature_info.channels()[source] for source in self._sources]
        for name in ("mean", "std"):
            self.register_buffer(f"pixel_{name}", 255 * torch.tensor(self.body.pretrained_cfg[name]))
        self._check_and_freeze(settings)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but leave the batch norms in evaluation mode."""
        super().train(mode)
        for norm in self._norms():
            norm.eval()
        return self

    def forward(self, pictures: Tensor) -> list[Tensor]:
        """Map uint8 RGB of (pictures, height, width, 3) to (pictures, channels, rows, columns) at each stride.

        The pictures are first padded to a multiple of the coarsest stride.
        """
        images = torch.addcmul(-self.pixel_mean / self.pixel_std, pictures, 1 / self.pixel_std)
        images = functional.pad(
            images, (0, 0, 0, -images.shape[2] % self._multiple, 0, -images.shape[1] % self._multiple)
        )
        maps = self.body(images.permute(0, 3, 1, 2))
        if getattr(self.body, "output_fmt", None) == "NHWC":
            maps = [one.permute(0, 3, 1, 2) for one in maps]
        sizes = [(images.shape[1] // stride, images.shape[2] // stride) for stride in self._strides]
        return [
            maps[source]
            if maps[source].shape[2:] == size
            else functional.interpolate(maps[source], size, mode="bilinear")
            for source, size in zip(self._sources, sizes, strict=True)
        ]

    def _norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.body.modules() if isinstance(module, nn.BatchNorm2d)]

    def _check_and_freeze(self, settings: NetworkSettings) -> None:
        """Run one picture to check that the model accepts any size, and to find the early layers to freeze."""
        height, width = 3 * max(64, self._multiple), 2 * max(64, self._multiple)
        frozen: list[nn.Module] = []
        coarsest = 0.0

        def record(layer: nn.Module, _: object, output: Tensor) -> None:
            nonlocal coarsest
            if isinstance(layer, nn.Conv2d) and output.shape[2] > 1:  # squeeze-and-excitation works on one pixel
                coarsest = max(coarsest, height / output.shape[2])
            if round(coarsest) <= settings.frozen_stride:
                frozen.append(layer)

        hooks = [layer.register_forward_hook(record) for layer in self.body.modules() if not list(layer.children())]
        try:
            with torch.no_grad():
                self.eval()(torch.zeros(1, height, width, 3, dtype=torch.uint8))
        except (AssertionError, RuntimeError) as error:
            raise UserError(
                f"The backbone {settings.backbone} needs a fixed input size, but a detector's pictures vary. "
                f"Choose another detector.network.backbone. The error was: {error}"
            ) from error
        for hook in hooks:
            hook.remove()
        if settings.pretrained:
            # Swin halves its maps with no convolution, so only the layers before a coarser one are known to be fine.
            for layer in [*self._norms(), *(frozen if round(coarsest) > settings.frozen_stride else frozen[:1])]:
                layer.requires_grad_(False)
        self.train()


class FeaturePyramid(FeaturePyramidNetwork):
    """torchvision's feature pyramid network, with a choice of upsampling."""

    def __init__(self, widths: list[int], settings: NetworkSettings) -> None:
        super().__init__(widths, settings.channels)
        self._upsampling = "bilinear" if settings.crowddet_geometry else "nearest"
        self._extra_level = settings.extra_level

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Merge the backbone's maps into levels of (pictures, channels, rows, columns), from fine to coarse."""
        merged = [lateral(one) for lateral, one in zip(self.inner_blocks, maps, strict=True)]
        for n in reversed(range(len(merged) - 1)):
            merged[n] = merged[n] + functional.interpolate(merged[n + 1], scale_factor=2, mode=self._upsampling)
        levels = [smooth(one) for smooth, one in zip(self.layer_blocks, merged, strict=True)]
        return [*levels, levels[-1][..., ::2, ::2]] if self._extra_level else levels
