"""AIA's interaction aggregation: person and memory blocks, in one serial chain or in parallel chains."""

import math
from functools import reduce

import torch
from pydantic import Field
from torch import Tensor, nn

from actorlab.core.section import Section
from actorlab.models.action.batches import ActorIndex
from actorlab.models.action.heads.layers import AttentionBlock, SeededDropout, linear

PERSON_SLOTS = 25  # the published weights expect a clip's people to be padded with zeros to this many


class InteractionSettings(Section):
    """The `action.interaction` settings."""

    added_later = ("parallel",)

    blocks: str = Field(
        "",
        pattern="^[PMO]*$",
        description="AIA's interaction blocks in order, such as `PMPM`. `P` attends to the people in the clip, and `M`"
        " to the memory of other seconds.",
    )
    dense: bool = Field(True, description="Give each block a learned mix of the outputs of all earlier blocks.")
    parallel: bool = Field(
        False, description="Give each kind of block a serial chain of its own, and sum the chains' outputs."
    )
    reach: int = Field(
        30, ge=0, description="The number of seconds that the memory covers before and after the keyframe."
    )
    people: int = Field(5, ge=1, description="The most people that the memory keeps from each second.")
    width: int = Field(1024, ge=2, description="The number of channels in the blocks.")
    lr: float = Field(1, gt=0, description="The blocks' learning rate, as a multiple of `train.lr`.")

    @property
    def has_memory(self) -> bool:
        """Whether any block reads the memory."""
        return "M" in self.blocks

    @property
    def names(self) -> list[str]:
        """The blocks' names, each a kind and a count within that kind, such as P1, M1, P2."""
        return [f"{kind}{self.blocks[: position + 1].count(kind)}" for position, kind in enumerate(self.blocks)]


class InteractionAggregation(nn.Module):
    """Lets each actor attend to the other people in the clip (P blocks) and to the memory (M blocks).

    Only imported weights have object (O) blocks. They get the input of a clip with no objects.
    """

    def __init__(self, settings: InteractionSettings, actor_width: int) -> None:
        super().__init__()
        width, names = settings.width, settings.names
        self.query = linear(actor_width, width)
        self._chain_of = {name: name[0] if settings.parallel else "" for name in names}
        last_blocks = {chain: name for name, chain in self._chain_of.items()}.values()
        # A P block that comes later in a chain takes the chain's own features as its keys.
        people_first = settings.parallel or names[0] == "P1"
        kinds = [kind for kind in "PMO" if kind in settings.blocks and (kind != "P" or people_first)]
        self.keys = nn.ModuleDict({kind: linear(actor_width, width) for kind in kinds})
        self.dropouts = nn.ModuleDict({name: SeededDropout() for name in ("query", *kinds)})
        self.blocks = nn.ModuleDict(
            {
                name: AttentionBlock(
                    width,
                    actor_width if name in last_blocks else width,
                    seconds=(2 * settings.reach + 1) * (name[0] == "M"),
                )
                for name in names
            }
        )
        # The latest output starts with nearly all the weight, so training begins as a plain chain.
        mixes = {str(n): (1 - torch.eye(n)[-1:].T).repeat(1, width) * math.log(1e-5) for n in range(2, len(names))}
        self.mixes = nn.ParameterDict(mixes if settings.dense and not settings.parallel else {})

    def forward(self, actors: Tensor, memory: Tensor | None, actor_index: ActorIndex) -> Tensor:
        """Return the residual to add to `actors`. Both are (people, actor_width).

        `memory` is (clips, seconds, people, actor_width). Its middle second is replaced by the actors themselves.
        """
        rows = {}
        if memory is not None:
            middle, per_second = memory.shape[1] // 2, memory.shape[2]
            now = actor_index.to_padded(actors.detach(), per_second)[:, None, :per_second]
            remembered = torch.cat([memory[:, :middle], now, memory[:, middle + 1 :]], 1).flatten(1, 2)
            rows["M"] = self._project_keys("M", remembered, actor_index.clip_seeds)
        if "O" in self.keys:
            rows["O"] = self._project_keys(
                "O", actors.new_zeros(len(actor_index.counts), 1, actors.shape[1]), actor_index.clip_seeds
            )
        slots = torch.arange(max(actor_index.max_count, PERSON_SLOTS), device=actors.device)
        visible = slots < actor_index.counts.clamp(min=PERSON_SLOTS)[:, None]

        first_query = self.dropouts["query"](self.query(actors), actor_index.person_seeds)
        outputs: list[Tensor] = []
        latest: dict[str, Tensor] = {}  # each chain's output so far
        for position, (name, block) in enumerate(self.blocks.items()):
            chain = self._chain_of[name]
            query = latest.get(chain, first_query)
            if str(position) in self.mixes:
                query = (torch.stack(outputs, dim=1) * self.mixes[str(position)].softmax(0)).sum(1)
            if name[0] == "P":
                others = query if chain in latest else self._project_keys("P", actors, actor_index.person_seeds)
                query = block(query, actor_index.to_padded(others, PERSON_SLOTS), actor_index, visible)
            else:
                query = block(query, rows[name[0]], actor_index)
            outputs.append(query)
            latest[chain] = query
        return reduce(torch.add, latest.values())

    def _project_keys(self, kind: str, features: Tensor, seeds: Tensor | None) -> Tensor:
        return self.dropouts[kind](self.keys[kind](features), seeds)
