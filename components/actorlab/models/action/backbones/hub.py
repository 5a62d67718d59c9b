"""Backbones from transformers and timm: VideoMAE, and any image model run on each frame."""

import inspect
import json
import math
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import Backbone, BackboneSettings, BackboneSpec, Normaliser, as_maps
from actorlab.models.pretrained import from_pretrained, from_pretrained_strict, import_transformers, timm_feature_model


def is_timm(settings: BackboneSettings) -> bool:
    return settings.kind == "frames" and "/" not in settings.name and timm.is_model(settings.name)


def hub_blueprint(source: str) -> BackboneSpec:
    """With this in its card, a trained model never needs the hub again."""
    transformers = import_transformers()
    config, processor = (
        from_pretrained(kind, source) for kind in (transformers.AutoConfig, transformers.AutoImageProcessor)
    )
    described = json.loads(getattr(config, "vision_config", config).to_json_string(use_diff=False))
    kept = {key: value for key, value in described.items() if key not in ("_name_or_path", "id2label", "label2id")}
    return BackboneSpec(pixel_mean=processor.image_mean, pixel_std=processor.image_std, hub_config=kept)


class TimmFrames(Backbone):
    def __init__(self, settings: BackboneSettings, download: bool) -> None:
        super().__init__()
        self.model = timm_feature_model(settings.name, pretrained=settings.pretrained and download, out_indices=[-1])
        (self.width,), (self.stride,) = self.model.feature_info.channels(), self.model.feature_info.reduction()
        self.normalise = Normaliser(self.model.pretrained_cfg["mean"], self.model.pretrained_cfg["std"])
        self.stages = _stages_of(self.model)

    def forward(self, clips: Tensor) -> Tensor:
        (images,) = self.model(self.normalise(clips))
        channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return as_maps(images.permute(0, 3, 1, 2) if channels_last else images, clips.shape[0])


class HubBackbone(Backbone):
    def __init__(self, blueprint: BackboneSpec, source: str | None) -> None:
        """`source` has the weights, unless they are random or about to be loaded."""
        super().__init__()
        transformers = import_transformers()
        config = transformers.AutoConfig.for_model(**blueprint.hub_config)
        auto, options = transformers.AutoModel, {"dtype": torch.float32}
        self.model = (
            from_pretrained_strict(auto, source, config=config, **options)
            if source
            else auto.from_config(config, trust_remote_code=False, **options)
        )
        self.normalise = Normaliser(blueprint.pixel_mean, blueprint.pixel_std)
        self.stages = _stages_of(self.model.train())


class HubFrames(HubBackbone):
    """A transformer's class token is joined to every place of its map."""

    def __init__(self, blueprint: BackboneSpec, source: str | None) -> None:
        super().__init__(blueprint, source)
        config, takes = self.model.config, inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        side = max(128, 16 * getattr(config, "patch_size", 1))  # so many places that a few extra tokens add no row
        with torch.no_grad():
            trial = self.model.eval()(pixel_values=torch.zeros(1, 3, side, side), **self._options).last_hidden_state
            self.stride = side // (trial.shape[2] if trial.ndim == 4 else math.isqrt(trial.shape[1]))
            self.width = self(torch.zeros(1, 1, side, side, 3, dtype=torch.uint8)).shape[4]
        self.train()

    def forward(self, clips: Tensor) -> Tensor:
        # Some families drop the rest, and some pad. An exported graph cannot choose by the size, so it always pads.
        if torch.compiler.is_exporting() or clips.shape[2] % self.stride or clips.shape[3] % self.stride:
            clips = functional.pad(clips, (0, 0, 0, -clips.shape[3] % self.stride, 0, -clips.shape[2] % self.stride))
        found = self.model(pixel_values=self.normalise(clips), **self._options).last_hidden_state
        if found.ndim == 4:
            return as_maps(found, clips.shape[0])
        rows, columns = (side // self.stride for side in clips.shape[2:4])
        places = found[:, -rows * columns :]
        if found.shape[1] > rows * columns:
            places = torch.cat([places, found[:, :1].expand_as(places)], dim=2)
        return places.reshape(clips.shape[0], -1, rows, columns, places.shape[2])


class VideoMAE(HubBackbone):
    """transformers takes only the clip size that it was trained on, so we add the positions, resized to fit."""

    positions: Tensor

    def __init__(self, blueprint: BackboneSpec, source: str | None, frames: int) -> None:
        super().__init__(blueprint, source)
        config: Any = self.model.config
        if config.model_type != "videomae":
            raise UserError(f"action.backbone.name is a {config.model_type} model, not a VideoMAE.")
        if frames % config.tubelet_size:
            raise UserError(f"This VideoMAE needs clip.frames to be a multiple of {config.tubelet_size}, not {frames}.")
        self.width, self.stride, side = config.hidden_size, config.patch_size, config.image_size // config.patch_size
        table = self.model.embeddings.position_embeddings.mT.unflatten(2, (-1, side, side))
        self.register_buffer("positions", table, persistent=False)

    def forward(self, clips: Tensor) -> Tensor:
        tubes = self.normalise(clips).unflatten(0, (clips.shape[0], -1)).transpose(1, 2)
        tubes = self.model.embeddings.patch_embeddings.projection(tubes)
        tubes = tubes + functional.interpolate(self.positions, tubes.shape[2:], mode="trilinear")
        tokens = self.model.encoder(tubes.flatten(2).mT).last_hidden_state
        # A fine-tuned checkpoint keeps its last norm in the classifier, which we leave behind.
        tokens = self.model.layernorm(tokens) if self.model.layernorm else functional.layer_norm(tokens, [self.width])
        return tokens.unflatten(1, tubes.shape[2:])


def _stages_of(model: nn.Module) -> list[nn.Module]:
    """The outermost row of layers that holds most of the weights: a transformer's blocks, or a CNN's stages."""

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters() if parameter.ndim > 1)

    lists = [one for one in model.modules() if isinstance(one, nn.ModuleList | nn.Sequential | nn.ModuleDict)]
    rows = [[layer for layer in row.children() if size(layer)] for row in lists if size(row) > size(model) / 2]
    return next((row for row in rows if len(row) > 1), [model])
