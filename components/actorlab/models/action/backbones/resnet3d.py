"""I3D and SlowFast, laid out so that the published weights fit, and the layers that 3D ResNets are made of.

Between layers, frames travel as a batch of images, (clips x frames, channels, rows, columns), in channels-last order.
That memory is also a batch of clips in channels-last order, so temporal convolutions need no copy. A `span` is a
temporal kernel size.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import Backbone, BackboneSpec, Normaliser, as_maps

BLOCKS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
NON_LOCAL_IN_RES4 = {50: (1, 3, 5), 101: (6, 13, 20)}


class ResNet3D(Backbone):
    """The base of I3D and SlowFast."""

    def _assemble(self, stages: list[nn.Module], spec: BackboneSpec, dilate: bool) -> None:
        self.normalise = Normaliser(spec.pixel_mean, spec.pixel_std)
        self.body, self.stages, self.stride = nn.Sequential(*stages), stages, 16 if dilate else 32
        # Until weights are loaded, each residual branch adds nothing. A frozen norm could not grow from zero.
        for module in self.modules():
            if isinstance(module, Bottleneck | NonLocal):
                for parameter in (module.c if isinstance(module, Bottleneck) else module.out).parameters(recurse=False):
                    nn.init.zeros_(parameter)


class I3D(ResNet3D):
    """The I3D ResNet of the non-local networks paper, with optional non-local blocks."""

    width = 2048

    def __init__(self, spec: BackboneSpec, frames: int, depth: int, dilate: bool, non_local: bool) -> None:
        super().__init__()
        if frames % 2:
            raise UserError(f"I3D halves time, so it needs an even clip.frames, not {frames}.")
        stages, half = [_stem(64, frames, 5, spec)], frames // 2
        for number, (count, pattern) in enumerate(zip(BLOCKS[depth], ((3, 3), (3, 1), (3, 1), (1, 3)), strict=True)):
            spans, inputs = [pattern[block % 2] for block in range(count)], 128 << number if number else 64
            stages.append(_res_stage(number, inputs, 64, half if number else frames, spans, dilate))
        stages[1].append(TemporalMaxPool())
        if non_local:
            group = half if half % spec.non_local_group else spec.non_local_group
            for block in (1, 3):
                stages[2][block].non_local = NonLocal(512, group, dot_product=False)
            for block in NON_LOCAL_IN_RES4[depth]:
                stages[3][block].non_local = NonLocal(1024, half, dot_product=False)
        self._assemble(list(stages), spec, dilate)

    def forward(self, clips: Tensor) -> Tensor:
        """Return the last stage's maps, as (clips, frames / 2, rows, columns, 2048)."""
        return as_maps(self.body(self.normalise(clips)), clips.shape[0])


class SlowFast(ResNet3D):
    """The SlowFast ResNet, with optional non-local blocks in its slow path."""

    width = 2048 + 256
    slow_frames: Tensor

    def __init__(self, spec: BackboneSpec, frames: int, depth: int, dilate: bool, non_local: bool) -> None:
        super().__init__()
        alpha = spec.alpha
        if frames % alpha:
            raise UserError(f"This SlowFast needs clip.frames to be a multiple of {alpha}, not {frames}.")
        slow_count = frames // alpha
        self._frames, self._alpha = frames, alpha
        # AlphAction's slow frames lie between the fast ones, and are read after them.
        own, subsampled = range(frames, frames + slow_count), torch.linspace(0, frames - 1, slow_count).long().tolist()
        self.register_buffer("slow_frames", torch.tensor(own if spec.own_slow_frames else subsampled), False)

        def lateral(width: int) -> InflatedConv:
            if spec.lateral_norm:
                return _conv_bn(width, 2 * width, frames, spec.lateral_span, time_stride=alpha)
            return InflatedConv(nn.Conv2d(width, 2 * width, 1), spec.lateral_span, frames, alpha)

        def spans(count: int, temporal_blocks: int) -> list[int]:
            return [3 if block < temporal_blocks else 1 for block in range(count)]

        stages = [SlowFastStage(_stem(64, slow_count, 1, spec), _stem(8, frames, 5, spec), lateral(8))]
        for number, count in enumerate(BLOCKS[depth]):
            fast_inputs = 16 << number if number else 8
            slow_spans = spans(count, (0, 0, spec.temporal_res4_blocks, count)[number])
            fast_spans = spans(count, spec.fast_temporal_res4_blocks if number == 2 else count)
            slow = _res_stage(number, 10 * fast_inputs, 64, slow_count, slow_spans, dilate)
            for block in NON_LOCAL_IN_RES4[depth] if non_local and number == 2 else ():
                slow[block].non_local = NonLocal(1024, slow_count, dot_product=True, time_pool=spec.non_local_time_pool)
            fast = _res_stage(number, fast_inputs, 8, frames, fast_spans, dilate)
            stages.append(SlowFastStage(slow, fast, lateral(32 << number) if number < 3 else None))
        self._assemble(list(stages), spec, dilate)

    def forward(self, clips: Tensor) -> Tensor:
        """Return both paths' maps at the slow frame rate, as (clips, frames / alpha, rows, columns, 2304)."""
        paths = self.normalise(clips[:, self.slow_frames]), self.normalise(clips[:, : self._frames])
        slow, fast = (as_maps(path, clips.shape[0]) for path in self.body(paths))
        return torch.cat([slow, fast.unflatten(1, (-1, self._alpha)).mean(2)], dim=4)


class SlowFastStage(nn.Module):
    """One stage of both paths, followed by the lateral convolution from the fast path to the slow one."""

    def __init__(self, slow: nn.Module, fast: nn.Module, lateral: InflatedConv | None) -> None:
        super().__init__()
        self.slow, self.fast, self.lateral = slow, fast, lateral

    def forward(self, paths: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Take and return the slow and the fast path's images."""
        slow, fast = self.slow(paths[0]), self.fast(paths[1])
        if self.lateral is None:
            return slow, fast
        lateral = self.lateral(fast)
        return torch.cat([slow, lateral.relu() if self.lateral.norm else lateral], dim=1), fast


class Bottleneck(nn.Module):
    """A ResNet bottleneck block, whose first convolution may be temporal, and which a non-local block may follow."""

    def __init__(self, inputs: int, inner: int, frames: int, span: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.a = _conv_bn(inputs, inner, frames, span)
        self.b = _conv_bn(inner, inner, frames, side=3, stride=stride, dilation=dilation)
        self.c = _conv_bn(inner, 4 * inner, frames)
        self.shortcut = _conv_bn(inputs, 4 * inner, frames, stride=stride) if inputs != 4 * inner else nn.Identity()
        self.non_local: nn.Module = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        """Map images of `inputs` channels to images of 4 x `inner` channels."""
        return self.non_local(self.c(self.b(self.a(images).relu_()).relu_()).add_(self.shortcut(images)).relu_())


class NonLocal(nn.Module):
    """A non-local block, in which each position attends to the pooled positions of `frames` frames.

    SlowFast uses the `dot_product` variant, which has no softmax.
    """

    def __init__(self, width: int, frames: int, dot_product: bool, time_pool: bool = False) -> None:
        super().__init__()
        self.theta, self.phi, self.g = (InflatedConv(nn.Conv2d(width, width // 2, 1), 1, frames) for _ in range(3))
        self.out = InflatedConv(nn.Conv2d(width // 2, width, 1), 1, frames)
        self.out.norm = FrozenBatchNorm(nn.BatchNorm2d(width), trainable=False)
        self._frames, self._dot_product, self._time_pool = frames, dot_product, time_pool

    def forward(self, images: Tensor) -> Tensor:
        """Add the attention's output to the images, which keep their shape."""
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


class InflatedConv(nn.Module):
    """A 2D convolution inflated to `span` frames, with the frozen norm after it folded into its weight.

    The 2D kernel becomes the middle slice and the others start at zero, so until it is trained the network gives each
    frame the features of the image model.
    """

    def __init__(self, conv: nn.Conv2d, span: int, frames: int, time_stride: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(functional.pad(conv.weight.detach()[:, :, None], (0, 0, 0, 0, *[span // 2] * 2)))
        self.bias = conv.bias
        self.norm: FrozenBatchNorm | None = None
        self.span, self.frames, self.time_stride, self.groups = span, frames, time_stride, conv.groups
        self.stride, self.padding, self.dilation = conv.stride, conv.padding, conv.dilation

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Convolve a batch of images, in which every `frames` consecutive images are one clip."""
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
        time_padding = self.span // 2
        if self.frames < self.span:  # torch's bf16 CPU kernel gives wrong gradients if it pads so short a clip
            clips, time_padding = functional.pad(clips, (0, 0, 0, 0, time_padding, time_padding)), 0
        stride, padding, dilation = (self.time_stride, *self.stride), (time_padding, *self.padding), (1, *self.dilation)
        clips = functional.conv3d(clips, weight, bias, stride, padding, dilation, self.groups)
        return clips.transpose(1, 2).flatten(0, 1)


class FrozenBatchNorm(nn.Module):
    """Batch normalisation with fixed statistics, so that a sample's output never depends on its batch."""

    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, norm: nn.BatchNorm2d, trainable: bool) -> None:
        super().__init__()
        self.weight, self.bias = norm.weight.requires_grad_(trainable), norm.bias.requires_grad_(trainable)
        self.register_buffer("mean", norm.running_mean)
        self.register_buffer("variance", norm.running_var)
        self.eps = norm.eps

    def scale_and_shift(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the factor and the offset of each channel."""
        scale = self.weight * torch.rsqrt(self.variance + self.eps)
        return scale, self.bias - self.mean * scale

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Normalise a batch of images."""
        scale, shift = (term.to(images.dtype)[:, None, None] for term in self.scale_and_shift())
        return torch.addcmul(shift, images, scale)


class TemporalMaxPool(nn.Module):
    """Max-pools each pair of consecutive frames."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Halve the number of images.

        They are split in their memory order, so that the gradient is channels-last too, and only a mask is saved for
        it.
        """
        early, late = images.permute(0, 2, 3, 1).unflatten(0, (-1, 2)).unbind(1)
        return torch.where(late > early, late, early).permute(0, 3, 1, 2)


def _stem(width: int, frames: int, span: int, spec: BackboneSpec) -> nn.Sequential:
    pool = nn.MaxPool2d(3, 2, spec.stem_pool_padding)
    # ReLU commutes with the pool, and has less to do after it.
    return nn.Sequential(_conv_bn(3, width, frames, span, side=7, stride=2), pool, nn.ReLU(inplace=True))


def _res_stage(number: int, inputs: int, base: int, frames: int, spans: list[int], dilate: bool) -> nn.Sequential:
    """Build a stage with one block for each span. `number` is 0 for res2, whose blocks are `base` wide inside."""
    inner, dilation = base << number, 2 if dilate and number == 3 else 1
    stride = 1 if number == 0 or dilation == 2 else 2
    first = Bottleneck(inputs, inner, frames, spans[0], stride, dilation)
    return nn.Sequential(first, *(Bottleneck(4 * inner, inner, frames, span, 1, dilation) for span in spans[1:]))


def _conv_bn(inputs: int, outputs: int, frames: int, span: int = 1, side: int = 1, **options: int) -> InflatedConv:
    """Build a convolution with a frozen norm. `options` may have `stride`, `dilation` and `time_stride`."""
    dilation = options.get("dilation", 1)
    flat = nn.Conv2d(inputs, outputs, side, options.get("stride", 1), side // 2 * dilation, dilation, bias=False)
    nn.init.kaiming_normal_(flat.weight)
    layer = InflatedConv(flat, span, frames, options.get("time_stride", 1))
    layer.norm = FrozenBatchNorm(nn.BatchNorm2d(outputs), trainable=False)
    return layer
