"""Boxes as offsets from other boxes."""

from torch import Tensor
from torchvision.models.detection._utils import BoxCoder


class Coder:
    """torchvision's coding, for sets: each of N references has K boxes."""

    def __init__(self, weights: tuple[float, float, float, float], plus_one: bool) -> None:
        """With `plus_one`, a reference's last pixel counts towards its width, as CrowdDet's weights expect."""
        self._coder, self._plus_one = BoxCoder(weights), plus_one

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        repeated = self._widened(references).repeat_interleave(boxes.shape[1], dim=0)
        return self._coder.encode_single(boxes.flatten(0, 1), repeated).view_as(boxes)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        return self._coder.decode_single(deltas.flatten(1), self._widened(references)).view_as(deltas)

    def _widened(self, references: Tensor) -> Tensor:
        return references + references.new_tensor([0, 0, 1, 1]) if self._plus_one else references
