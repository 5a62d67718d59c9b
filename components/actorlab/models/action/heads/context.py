"""The context heads of Context-Aware RCNN: attention over the scene, and over the long-term feature bank."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from actorlab.core.section import Section
from actorlab.models.action.batches import ActorIndex
from actorlab.models.action.heads.layers import AttentionBlock, SeededDropout, linear

GRID_SIZE = 7  # cells along each side of a pooled scene or RoI


class SceneAttention(nn.Module):
    """The head of the Video Action Transformer, in which each actor attends to the cells of the scene's map."""

    width, heads, layers = 128, 2, 3

    def __init__(self, actor_width: int, scene_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(actor_width, self.width)
        self.places = nn.Sequential(nn.LayerNorm(scene_width), nn.Linear(scene_width, self.width))
        self.positions = nn.Parameter(0.02 * torch.randn(GRID_SIZE**2, self.width))
        self.units = nn.ModuleList(_TransformerUnit(self.width, self.heads) for _ in range(self.layers))

    def forward(self, actors: Tensor, scenes: Tensor, actor_index: ActorIndex) -> Tensor:
        """Map `actors` of (people, actor_width) and `scenes` of (clips, cells, scene_width) to (people, `width`)."""
        queries, places = actor_index.to_padded(self.query(actors)), self.places(scenes) + self.positions
        seeds = (
            None
            if actor_index.person_seeds is None
            else actor_index.to_padded(actor_index.person_seeds[:, None])[..., 0]
        )
        for unit in self.units:
            queries = unit(queries, places, seeds)
        return queries[actor_index.clips, actor_index.slots]


class _TransformerUnit(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.after_attention, self.after_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention_dropout, self.mlp_dropout = SeededDropout(), SeededDropout()

    def forward(self, queries: Tensor, places: Tensor, seeds: Tensor | None) -> Tensor:
        attended = self.attention(queries, places, places, need_weights=False)[0]
        queries = self.after_attention(queries + self.attention_dropout(attended, seeds))
        return self.after_mlp(queries + self.mlp_dropout(self.mlp(queries), seeds))


class BankSettings(Section):
    """The `action.bank` settings."""

    block: Literal["none", "average", "projected", "attention"] = Field(
        "none",
        description="How the long-term feature bank is read: by its mean (`average`), by its mean and the block's last"
        " linear layer (`projected`), or by LFB's non-local block (`attention`). `none` uses no bank.",
    )
    seconds: int = Field(60, ge=1, description="The length of the bank's window, which is centred on the keyframe.")
    people: int = Field(5, ge=1, description="The most people kept from each second, highest box score first.")
    threshold: float = Field(0.9, ge=0, le=1, description="The least score that a proposal needs to enter the bank.")
    layers: int = Field(3, ge=1, description="The number of blocks that read the bank.")
    width: int = Field(512, ge=2, description="The number of channels in those blocks.")


class FeatureBankOperator(nn.Module):
    """LFB's feature bank operator: a stack of blocks in which each actor reads their clip's window of the bank."""

    def __init__(self, settings: BankSettings, query_width: int, bank_width: int) -> None:
        super().__init__()
        self.query, self.rows = linear(query_width, settings.width), linear(bank_width, settings.width)
        self.query_dropout, self.rows_dropout = SeededDropout(), SeededDropout()
        kind = {"attends": settings.block == "attention", "projects": settings.block != "average"}
        self.blocks = nn.ModuleList(
            AttentionBlock(settings.width, settings.width, **kind) for _ in range(settings.layers)
        )

    def forward(self, actors: Tensor, bank: Tensor, actor_index: ActorIndex) -> Tensor:
        """Map `actors` of (people, query_width) and `bank` of (clips, rows, bank_width) to (people, block width)."""
        query = self.query_dropout(self.query(actors), actor_index.person_seeds)
        rows = self.rows_dropout(self.rows(bank), actor_index.clip_seeds)
        for block in self.blocks:
            query = block(query, rows, actor_index)
        return query
