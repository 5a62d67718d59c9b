"""I3D and SlowFast, with non-local blocks, shaped so that the released weights fit."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import Backbone, BackboneSettings, BackboneSpec, Normaliser, as_maps

BLOCKS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
NON_LOCAL_IN_RES4 = {50: (1, 3, 5), 101: (6, 13, 20)}


def conv(inputs: int, outputs: int, frames: int, span: int = 1, side: int = 1, **options: int) -> InflatedConv:
    """With its norm. `options` may have `stride`, `dilation` and `time_stride`."""
    dilation = options.get("dilation", 1)
    flat = nn.Conv2d(inputs, outputs, side, options.get("stride", 1), side // 2 * dilation, dilation, bias=False)
    nn.init.kaiming_normal_(flat.weight)
    layer = InflatedConv(flat, span, frames, options.get("time_stride", 1))
    layer.norm = FrozenNorm(nn.BatchNorm2d(outputs), trainable=False)
    return layer


class NonLocal(nn.Module):
    def __init__(self, width: int, frames: int, dot_product: bool, time_pool: bool = False) -> None:
        """Each place attends to the pooled places of `frames` frames. SlowFast's kind has no softmax."""
        super().__init__()
        self.theta, self.phi, self.g = (InflatedConv(nn.Conv2d(width, width // 2, 1), 1, frames) for _ in range(3))
        self.out = InflatedConv(nn.Conv2d(width // 2, width, 1), 1, frames)
        self.out.norm = FrozenNorm(nn.BatchNorm2d(width), trainable=False)
        self._frames, self._dot_product, self._time_pool = frames, dot_product, time_pool

    def forward(self, images: Tensor) -> Tensor:
        pooled = functional.max_pool2d(images, [min(2, side) for side in images.shape[2:]])
        if self._time_pool and self._frames > 1:
            pairs = pooled.unflatten(0, (-1, self._frames))[:, : self._frames // 2 * 2]
            pooled = torch.maximum(pairs[:, 0::2], pairs[:, 1::2]).flatten(0, 1)
        groups = images.shape[0] // self._frames
        queries, keys, values = (
            as_maps(maps, groups).flatten(1, 3)[:, None]
            for maps in (self.theta(images), self.phi(pooled), self.g(pooled))
        )
        if self._dot_product:
            mixed = queries @ (keys.mT @ values / keys.shape[2])
        else:
            mixed = functional.scaled_dot_product_attention(queries, keys, values)
        return images + self.out(mixed.reshape(images.shape[0], *images.shape[2:], -1).permute(0, 3, 1, 2))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, frames: int, span: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.a = conv(inputs, inner, frames, span)
        self.b = conv(inner, inner, frames, side=3, stride=stride, dilation=dilation)
        self.c = conv(inner, 4 * inner, frames)
        self.shortcut = conv(inputs, 4 * inner, frames, stride=stride) if inputs != 4 * inner else nn.Identity()
        self.non_local: nn.Module = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return self.non_local(self.c(self.b(self.a(images).relu_()).relu_()).add_(self.shortcut(images)).relu_())


def stem(width: int, frames: int, span: int, blueprint: BackboneSpec) -> nn.Sequential:
    pool = nn.MaxPool2d(3, 2, blueprint.stem_pool_padding)
    # ReLU commutes with the pool, and has less to do after it.
    return nn.Sequential(conv(3, width, frames, span, side=7, stride=2), pool, nn.ReLU(inplace=True))


def res_stage(number: int, inputs: int, base: int, frames: int, spans: list[int], dilate: bool) -> nn.Sequential:
    """`number` counts from 0 for res2, whose blocks are `base` wide inside. Each span is a block."""
    inner, dilation = base << number, 2 if dilate and number == 3 else 1
    stride = 1 if number == 0 or dilation == 2 else 2
    first = Bottleneck(inputs, inner, frames, spans[0], stride, dilation)
    return nn.Sequential(first, *(Bottleneck(4 * inner, inner, frames, span, 1, dilation) for span in spans[1:]))


class ResNet3D(Backbone):
    def finish(self, settings: BackboneSettings, blueprint: BackboneSpec, stages: list[nn.Module]) -> None:
        self.normalise = Normaliser(blueprint.pixel_mean, blueprint.pixel_std)
        self.body, self.stages, self.stride = nn.Sequential(*stages), stages, 16 if settings.dilate else 32
        # Until weights are loaded, each residual branch adds nothing. A frozen norm could not grow from zero.
        for module in self.modules():
            if isinstance(module, Bottleneck | NonLocal):
                for parameter in (module.c if isinstance(module, Bottleneck) else module.out).parameters(recurse=False):
                    nn.init.zeros_(parameter)


class I3D(ResNet3D):
    width = 2048

    def __init__(self, settings: BackboneSettings, blueprint: BackboneSpec, frames: int) -> None:
        super().__init__()
        if frames % 2:
            raise UserError(f"I3D halves time, so it needs an even clip.frames, not {frames}.")
        stages, half = [stem(64, frames, 5, blueprint)], frames // 2
        for number, (count, pattern) in enumerate(
            zip(BLOCKS[settings.depth], ((3, 3), (3, 1), (3, 1), (1, 3)), strict=True)
        ):
            spans, inputs = [pattern[block % 2] for block in range(count)], 128 << number if number else 64
            stages.append(res_stage(number, inputs, 64, half if number else frames, spans, settings.dilate))
        stages[1].append(PoolTime())
        if settings.non_local:
            group = half if half % blueprint.non_local_group else blueprint.non_local_group
            for block in (1, 3):
                stages[2][block].non_local = NonLocal(512, group, dot_product=False)
            for block in NON_LOCAL_IN_RES4[settings.depth]:
                stages[3][block].non_local = NonLocal(1024, half, dot_product=False)
        self.finish(settings, blueprint, list(stages))

    def forward(self, clips: Tensor) -> Tensor:
        return as_maps(self.body(self.normalise(clips)), clips.shape[0])


class TwoPaths(nn.Module):
    """One stage of SlowFast. A lateral convolution then adds the fast path's maps to the slow path's."""

    def __init__(self, slow: nn.Module, fast: nn.Module, lateral: InflatedConv | None) -> None:
        super().__init__()
        self.slow, self.fast, self.lateral = slow, fast, lateral

    def forward(self, paths: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        slow, fast = self.slow(paths[0]), self.fast(paths[1])
        if self.lateral is None:
            return slow, fast
        across = self.lateral(fast)
        return torch.cat([slow, across.relu() if self.lateral.norm else across], dim=1), fast


class SlowFast(ResNet3D):
    width = 2048 + 256
    slow_frames: Tensor

    def __init__(self, settings: BackboneSettings, blueprint: BackboneSpec, frames: int) -> None:
        super().__init__()
        alpha = blueprint.alpha
        if frames % alpha:
            raise UserError(f"This SlowFast needs clip.frames to be a multiple of {alpha}, not {frames}.")
        few = frames // alpha
        self._frames, self._alpha = frames, alpha
        # AlphAction's slow frames lie between the fast ones, and are read after them.
        own, spread = range(frames, frames + few), torch.linspace(0, frames - 1, few).long().tolist()
        self.register_buffer("slow_frames", torch.tensor(own if blueprint.own_slow_frames else spread), False)

        def lateral(width: int) -> InflatedConv:
            if blueprint.lateral_norm:
                return conv(width, 2 * width, frames, blueprint.lateral_span, time_stride=alpha)
            return InflatedConv(nn.Conv2d(width, 2 * width, 1), blueprint.lateral_span, frames, alpha)

        def spans(count: int, temporal_blocks: int) -> list[int]:
            return [3 if block < temporal_blocks else 1 for block in range(count)]

        stages = [TwoPaths(stem(64, few, 1, blueprint), stem(8, frames, 5, blueprint), lateral(8))]
        for number, count in enumerate(BLOCKS[settings.depth]):
            fast_inputs = 16 << number if number else 8
            slow_spans = spans(count, (0, 0, blueprint.temporal_res4_blocks, count)[number])
            fast_spans = spans(count, blueprint.fast_temporal_res4_blocks if number == 2 else count)
            slow = res_stage(number, 10 * fast_inputs, 64, few, slow_spans, settings.dilate)
            for block in NON_LOCAL_IN_RES4[settings.depth] if settings.non_local and number == 2 else ():
                slow[block].non_local = NonLocal(1024, few, dot_product=True, time_pool=blueprint.non_local_time_pool)
            fast = res_stage(number, fast_inputs, 8, frames, fast_spans, settings.dilate)
            stages.append(TwoPaths(slow, fast, lateral(32 << number) if number < 3 else None))
        self.finish(settings, blueprint, list(stages))

    def forward(self, clips: Tensor) -> Tensor:
        paths = self.normalise(clips[:, self.slow_frames]), self.normalise(clips[:, : self._frames])
        slow, fast = (as_maps(path, clips.shape[0]) for path in self.body(paths))
        return torch.cat([slow, fast.unflatten(1, (-1, self._alpha)).mean(2)], dim=4)


# JOINED: The layers of our 3D ResNets.
# JOINED:
# JOINED: Frames travel as a batch of images in channels-last order. That memory is also a batch of clips in
# JOINED: channels-last order, so the few convolutions that look along time need no copy.


class FrozenNorm(nn.Module):
    """Batch normalisation with fixed statistics, so a batch's makeup never changes a sample's output."""

    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, norm: nn.BatchNorm2d, trainable: bool) -> None:
        super().__init__()
        self.weight, self.bias = norm.weight.requires_grad_(trainable), norm.bias.requires_grad_(trainable)
        self.register_buffer("mean", norm.running_mean)
        self.register_buffer("variance", norm.running_var)
        self.eps = norm.eps

    def scale_and_shift(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale = self.weight * torch.rsqrt(self.variance + self.eps)
        return scale, self.bias - self.mean * scale

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scale, shift = (term.to(images.dtype)[:, None, None] for term in self.scale_and_shift())
        return torch.addcmul(shift, images, scale)


class InflatedConv(nn.Module):
    """A 2D convolution that may look along time, with the frozen norm after it folded into its weight.

    The 2D kernel becomes the middle slice and the others start at zero, so until it is trained the
    network gives each frame the features of the image model.
    """

    def __init__(self, conv: nn.Conv2d, span: int, frames: int, time_stride: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(functional.pad(conv.weight.detach()[:, :, None], (0, 0, 0, 0, *[span // 2] * 2)))
        self.bias = conv.bias
        self.norm: FrozenNorm | None = None
        self.span, self.frames, self.time_stride, self.groups = span, frames, time_stride, conv.groups
        self.stride, self.padding, self.dilation = conv.stride, conv.padding, conv.dilation

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        weight: torch.Tensor = self.weight
        bias: torch.Tensor | None = self.bias
        if self.norm is not None:
            scale, shift = self.norm.scale_and_shift()
            weight, bias = (weight * scale.view(-1, 1, 1, 1, 1), shift if bias is None else shift + bias * scale)
        if self.span == 1:
            return functional.conv2d(
                images, weight[:, :, 0], bias, self.stride, self.padding, self.dilation, self.groups
            )
        assert not isinstance(self.padding, str)
        clips = images.unflatten(0, (-1, self.frames)).transpose(1, 2)
        reach = self.span // 2
        if self.frames < self.span:  # left to pad so short a clip, torch's bf16 CPU kernel gives wrong gradients
            clips, reach = functional.pad(clips, (0, 0, 0, 0, reach, reach)), 0
        stride, padding, dilation = (self.time_stride, *self.stride), (reach, *self.padding), (1, *self.dilation)
        clips = functional.conv3d(clips, weight, bias, stride, padding, dilation, self.groups)
        return clips.transpose(1, 2).flatten(0, 1)


class PoolTime(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Cut in the memory's own order, so the gradient comes back channels-last. Only a mask is saved for it."""
        early, late = images.permute(0, 2, 3, 1).unflatten(0, (-1, 2)).unbind(1)
        return torch.where(late > early, late, early).permute(0, 3, 1, 2)
