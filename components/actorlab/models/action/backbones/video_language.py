"""The vision halves of X-CLIP and SigLIP, whose embeddings of clips can be compared with those of text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import Backbone, BackboneSpec, Normaliser, pad_to_stride
from actorlab.models.action.backbones.hub import build_hub_model
from actorlab.models.pretrained import from_pretrained, from_pretrained_strict, import_transformers

SENTENCES_PER_BATCH = 64


class VideoLanguageBackbone(Backbone):
    """A vision transformer whose maps end with the clip's embedding, which is the same in every cell.

    The embedding's length is the square root of `embedding_width`, so its channels are as large as the others.
    """

    embedding_width: int
    text_padding: str  # as in the text encoder's training

    def __init__(self, spec: BackboneSpec, vision_model: Any) -> None:
        super().__init__()
        self.vision_model, self.normalise = vision_model.train(), Normaliser(spec.pixel_mean, spec.pixel_std)
        self.stride, self.stages = vision_model.config.patch_size, list(vision_model.encoder.layers)

    @torch.no_grad()
    def embed_text(self, source: str, sentences: Sequence[str]) -> Tensor:
        """Load the text encoder that belongs to these weights, and return unit embeddings of (sentences, width)."""
        transformers, parts = import_transformers(), []
        tokenizer = from_pretrained(transformers.AutoTokenizer, source)
        model = from_pretrained_strict(transformers.AutoModel, source, dtype=torch.float32)
        limit = model.config.text_config.max_position_embeddings
        for first in range(0, len(sentences), SENTENCES_PER_BATCH):
            batch = sentences[first : first + SENTENCES_PER_BATCH]
            tokens = tokenizer(batch, padding=self.text_padding, max_length=limit)
            if len(longest := max(tokens.input_ids, key=len)) > limit:
                raise UserError(
                    f"{source} reads {limit} tokens at most. Shorten {batch[tokens.input_ids.index(longest)]!r}."
                )
            parts.append(model.get_text_features(torch.tensor(tokens.input_ids)).pooler_output)
        return functional.normalize(torch.cat(parts), dim=1)

    def _encode_frames(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Return patches of (clips, frames, rows, columns, width), and pooled features of (clips, frames, width)."""
        clips = pad_to_stride(clips, self.stride)
        count, frames, rows, columns = *clips.shape[:2], clips.shape[2] // self.stride, clips.shape[3] // self.stride
        outputs = self.vision_model(pixel_values=self.normalise(clips), interpolate_pos_encoding=True)
        patches = outputs.last_hidden_state[:, -rows * columns :]
        return patches.reshape(count, frames, rows, columns, -1), outputs.pooler_output.unflatten(0, (count, frames))

    def _with_embedding(self, maps: Tensor, embedding: Tensor) -> Tensor:
        embedding = functional.normalize(embedding.float(), dim=1) * self.embedding_width**0.5
        return torch.cat([maps.float(), embedding[:, None, None, None].expand(*maps.shape[:4], -1)], dim=4)


class XClip(VideoLanguageBackbone):
    """X-CLIP. A cell holds its patch, its frame's class token and the video embedding."""

    text_padding = "longest"

    def __init__(self, spec: BackboneSpec, source: str | None, frames: int) -> None:
        model = build_hub_model(spec, source, "xclip")
        config = model.config.vision_config
        if frames != config.num_frames:
            raise UserError(f"This X-CLIP reads {config.num_frames} frames, not {frames}. Change clip.frames.")
        super().__init__(spec, model.vision_model)
        self.visual_projection: nn.Module = model.visual_projection
        self.mit: nn.Module = model.mit.train()  # the transformer that integrates the frames
        self.embedding_width = model.config.projection_dim
        self.width = 2 * config.hidden_size + self.embedding_width

    def forward(self, clips: Tensor) -> Tensor:
        """Return maps of (clips, frames, rows, columns, width)."""
        patches, frames = self._encode_frames(clips)
        patches = self.vision_model.post_layernorm(patches)
        maps = torch.cat([patches, frames[:, :, None, None].expand_as(patches)], dim=4)
        return self._with_embedding(maps, self.mit(self.visual_projection(frames)).pooler_output)


class Siglip(VideoLanguageBackbone):
    """SigLIP or SigLIP 2, applied to each frame. A cell holds its patch and the mean of the frames' embeddings."""

    text_padding = "max_length"

    def __init__(self, spec: BackboneSpec, source: str | None, frames: int) -> None:
        model = build_hub_model(spec, source, "siglip_vision_model")
        super().__init__(spec, model)
        self.embedding_width = model.config.hidden_size
        self.width = 2 * self.embedding_width

    def forward(self, clips: Tensor) -> Tensor:
        """Return maps of (clips, frames, rows, columns, width)."""
        patches, frames = self._encode_frames(clips)
        return self._with_embedding(patches, functional.normalize(frames.float(), dim=2).mean(1))
