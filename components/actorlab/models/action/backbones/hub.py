"""Backbones from transformers and timm: VideoMAE, V-JEPA 2, and any image model applied to each frame."""

import inspect
import json
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import Backbone, BackboneSpec, Normaliser, as_maps, pad_to_stride
from actorlab.models.pretrained import from_pretrained, from_pretrained_strict, import_transformers, timm_feature_model


class TimmFrames(Backbone):
    """A timm image model, applied to each frame."""

    def __init__(self, name: str, download: bool) -> None:
        super().__init__()
        self.model = timm_feature_model(name, pretrained=download, out_indices=[-1])
        (self.width,), (self.stride,) = self.model.feature_info.channels(), self.model.feature_info.reduction()
        self.normalise = Normaliser(self.model.pretrained_cfg["mean"], self.model.pretrained_cfg["std"])
        self.stages = _find_stages(self.model)

    def forward(self, clips: Tensor) -> Tensor:
        """Return the last feature map of each frame, as (clips, frames, rows, columns, width)."""
        (images,) = self.model(self.normalise(clips))
        channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return as_maps(images.permute(0, 3, 1, 2) if channels_last else images, clips.shape[0])


class HubBackbone(Backbone):
    """The base of transformers backbones. `source` names the weights, or is None to leave them random."""

    def __init__(self, spec: BackboneSpec, source: str | None, model_type: str | None = None) -> None:
        super().__init__()
        self.model = build_hub_model(spec, source, model_type)
        self.normalise = Normaliser(spec.pixel_mean, spec.pixel_std)
        self.stages = _find_stages(self.model.train())


class HubFrames(HubBackbone):
    """A transformers image model, applied to each frame. A class token is concatenated to every patch."""

    def __init__(self, spec: BackboneSpec, source: str | None) -> None:
        super().__init__(spec, source)
        config, parameters = self.model.config, inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in parameters else {}
        side = max(128, 16 * getattr(config, "patch_size", 1))  # so large that a few extra tokens cannot add a row
        with torch.no_grad():
            probe = self.model.eval()(pixel_values=torch.zeros(1, 3, side, side), **self._options).last_hidden_state
            self.stride = side // (probe.shape[2] if probe.ndim == 4 else math.isqrt(probe.shape[1]))
            self.width = self(torch.zeros(1, 1, side, side, 3, dtype=torch.uint8)).shape[4]
        self.train()

    def forward(self, clips: Tensor) -> Tensor:
        """Return the last hidden state of each frame, as (clips, frames, rows, columns, width)."""
        clips = pad_to_stride(clips, self.stride)
        hidden = self.model(pixel_values=self.normalise(clips), **self._options).last_hidden_state
        if hidden.ndim == 4:
            return as_maps(hidden, clips.shape[0])
        rows, columns = (side // self.stride for side in clips.shape[2:4])
        patches = hidden[:, -rows * columns :]
        if hidden.shape[1] > rows * columns:
            patches = torch.cat([patches, hidden[:, :1].expand_as(patches)], dim=2)
        return patches.reshape(clips.shape[0], -1, rows, columns, patches.shape[2])


class VideoMAE(HubBackbone):
    """VideoMAE for clips of any size.

    transformers takes only the size that the model was trained on, so the position embeddings are resized and added
    here.
    """

    positions: Tensor

    def __init__(self, spec: BackboneSpec, source: str | None, frames: int) -> None:
        super().__init__(spec, source, "videomae")
        config = self.model.config
        if frames % config.tubelet_size:
            raise UserError(f"This VideoMAE needs clip.frames to be a multiple of {config.tubelet_size}, not {frames}.")
        self.width, self.stride, side = config.hidden_size, config.patch_size, config.image_size // config.patch_size
        table = self.model.embeddings.position_embeddings.mT.unflatten(2, (-1, side, side))
        self.register_buffer("positions", table, persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        """Return the last hidden state, as (clips, tubelets, rows, columns, width)."""
        tubes = self.normalise(clips).unflatten(0, (clips.shape[0], -1)).transpose(1, 2)
        tubes = self.model.embeddings.patch_embeddings.projection(tubes)
        tubes = tubes + functional.interpolate(self.positions, tubes.shape[2:], mode="trilinear")
        tokens = self.model.encoder(tubes.flatten(2).mT).last_hidden_state
        # A fine-tuned checkpoint keeps its last norm in the classifier, which is not loaded.
        tokens = self.model.layernorm(tokens) if self.model.layernorm else functional.layer_norm(tokens, [self.width])
        return tokens.unflatten(1, tubes.shape[2:])


class VJepa2(HubBackbone):
    """V-JEPA 2's encoder, for clips of any size.

    transformers assumes the square grid that the model was trained on, so each token's place in a grid of this clip's
    size is passed to the rotary embeddings.
    """

    GRID_SIDE = 512  # patches; wider than any frame

    def __init__(self, spec: BackboneSpec, source: str | None, frames: int) -> None:
        super().__init__(spec, source, "vjepa2")
        config = self.model.config
        if frames % config.tubelet_size:
            raise UserError(f"V-JEPA 2 needs clip.frames to be a multiple of {config.tubelet_size}, not {frames}.")
        self.model = self.model.encoder  # the predictor serves only in pre-training
        self.width, self.stride, self.stages = config.hidden_size, config.patch_size, list(self.model.layer)
        for layer in self.model.layer:
            layer.attention.grid_size = self.GRID_SIDE

    def forward(self, clips: Tensor) -> Tensor:
        """Return the last hidden state, as (clips, tubelets, rows, columns, width)."""
        clips = pad_to_stride(clips, self.stride)
        tubes = self.normalise(clips).unflatten(0, (clips.shape[0], -1)).transpose(1, 2)
        tubes = self.model.embeddings.patch_embeddings.proj(tubes)
        times, rows, columns = (torch.arange(side, device=clips.device) for side in tubes.shape[2:])
        places = (times[:, None, None] * self.GRID_SIDE + rows[:, None]) * self.GRID_SIDE + columns
        tokens = tubes.flatten(2).mT
        for layer in self.model.layer:
            tokens = layer(tokens, places.flatten()[None])[0]
        return self.model.layernorm(tokens).unflatten(1, tubes.shape[2:])


def build_hub_model(spec: BackboneSpec, source: str | None, model_type: str | None = None) -> Any:
    """Build a spec's transformers model, which must be of `model_type` if that is given. See `HubBackbone`."""
    if model_type not in (None, found := spec.hub_config["model_type"]):
        raise UserError(f"action.backbone names a {found} model, but its `kind` needs a {model_type} model.")
    transformers = import_transformers()
    config, auto = transformers.AutoConfig.for_model(**spec.hub_config), transformers.AutoModel
    if source:
        return from_pretrained_strict(auto, source, config=config, dtype=torch.float32)
    return auto.from_config(config, trust_remote_code=False, dtype=torch.float32)


def is_timm_model(name: str) -> bool:
    """Tell whether `name` is a timm model, and not a hub name or a folder."""
    if "/" in name:
        return False
    import timm  # here, because it takes two seconds

    return timm.is_model(name)


def read_hub_spec(source: str) -> BackboneSpec:
    """Read a transformers model's configuration and normalisation, so that a trained model never needs the hub."""
    transformers = import_transformers()
    config = from_pretrained(transformers.AutoConfig, source)
    processor = from_pretrained(
        transformers.AutoVideoProcessor if config.model_type == "vjepa2" else transformers.AutoImageProcessor, source
    )
    if config.model_type != "xclip":  # its projection and its frame transformer are not part of its vision model
        config = getattr(config, "vision_config", config)
    full = json.loads(config.to_json_string(use_diff=False))
    kept = {key: value for key, value in full.items() if key not in ("_name_or_path", "id2label", "label2id")}
    return BackboneSpec(pixel_mean=processor.image_mean, pixel_std=processor.image_std, hub_config=kept)


def _find_stages(model: nn.Module) -> list[nn.Module]:
    """Find the outermost list of layers that holds most of the weights: a transformer's blocks or a CNN's stages."""

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters() if parameter.ndim > 1)

    lists = [one for one in model.modules() if isinstance(one, nn.ModuleList | nn.Sequential | nn.ModuleDict)]
    rows = [[layer for layer in row.children() if size(layer)] for row in lists if size(row) > size(model) / 2]
    return next((row for row in rows if len(row) > 1), [model])
