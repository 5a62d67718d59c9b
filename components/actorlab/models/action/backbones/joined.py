"""A backbone that concatenates the features of several others."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlab.models.action.backbones.base import Backbone, as_maps


class JoinedBackbone(Backbone):
    """Runs each member on its share of the frames, and concatenates their maps in the order of the members' names.

    The joined maps have the grid of the coarsest member, and as many times as the member that has most.
    """

    def __init__(self, members: Mapping[str, Backbone], frames: Mapping[str, int]) -> None:
        super().__init__()
        self.members = nn.ModuleDict({name: members[name] for name in sorted(members)})
        self._frames = [frames[name] for name in self.members]
        self.width, self.stride = (
            sum(one.width for one in members.values()),
            max(one.stride for one in members.values()),
        )
        self.stages = []  # each member has its own

    def forward(self, clips: Tensor) -> Tensor:
        """Return maps of (clips, times, rows, columns, width)."""
        members = zip(members_of(self), self._frames, strict=True)
        maps = [member(_resample_time(clips, frames)).float() for member, frames in members]
        strides, times = [member.stride for member in members_of(self)], max(one.shape[1] for one in maps)
        rows, columns = maps[strides.index(self.stride)].shape[2:4]
        return torch.cat([_resample_time(_resize(one, (rows, columns)), times) for one in maps], dim=4)


def members_of(backbone: Backbone) -> list[Backbone]:
    """Return a joined backbone's members in the order of their channels, or else the backbone itself."""
    if isinstance(backbone, JoinedBackbone):
        return [one for one in backbone.members.values() if isinstance(one, Backbone)]
    return [backbone]


def _resample_time(sequence: Tensor, count: int) -> Tensor:
    """Cut axis 1 into `count` equal spans, and take the entry in the middle of each."""
    length = sequence.shape[1]
    return sequence if length == count else sequence[:, [(2 * n + 1) * length // (2 * count) for n in range(count)]]


def _resize(maps: Tensor, grid: tuple[int, int]) -> Tensor:
    return as_maps(functional.adaptive_avg_pool2d(maps.flatten(0, 1).permute(0, 3, 1, 2), grid), maps.shape[0])
