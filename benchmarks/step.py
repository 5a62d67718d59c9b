"""A training step of I3D-R50 with frozen norms on the CPU: two clips of 8 frames of 224x224, and SGD.

`memory_share` is of the tensors that a forward pass saves for the backward one, ours over the peer's. Each counts once,
and the parameters do not; our scaled copies of them do.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.harness import conclude, race, require_same
from benchmarks.infer import clips_of, logits_of
from benchmarks.jpegs import Copies, on_each_video
from benchmarks.reference_models import CLASSES, PEER, i3d_twins, settings_of, tolerance

CLIPS = 2
LABELS = torch.eye(CLIPS, CLASSES)


@dataclass
class Learner:
    network: nn.Module
    logits: Callable[[], Tensor]

    def __post_init__(self) -> None:
        self.trained = [one for one in self.network.parameters() if one.requires_grad]
        self._optimizer = torch.optim.SGD(self.trained, 1e-6, momentum=0.9, nesterov=True, fused=True)

    def loss(self) -> Tensor:
        return functional.binary_cross_entropy_with_logits(self.logits(), LABELS)

    def step(self) -> None:
        self.loss().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def first_layers_gradient(self) -> Tensor:
        """It has come through every other layer."""
        return torch.autograd.grad(self.loss(), self.trained[0])[0]

    def saved_megabytes(self) -> float:
        sizes = {}

        def note(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.loss()
        own = {tensor.untyped_storage().data_ptr() for tensor in self.network.state_dict().values()}
        return round(sum(size for place, size in sizes.items() if place not in own) / 1e6)


def measure(copies: Copies) -> dict[str, object]:
    (model, twin), clips = i3d_twins(), clips_of(copies, CLIPS)
    ours = Learner(model.network.train(), logits_of(model, clips))
    peer = Learner(twin, lambda: twin.head(twin.features(clips)))
    gradients = ours.first_layers_gradient(), peer.first_layers_gradient()
    error = require_same("gradients", *gradients, 10 * tolerance(model.hardware))
    layout = twin.choose_layout(lambda: torch.autograd.grad(peer.loss(), peer.trained))
    saved = ours.saved_megabytes(), peer.saved_megabytes()
    for learner in (ours, peer):  # the first step also makes the momentum
        learner.step()
    memory = {"ours_saved_mb": saved[0], "peer_saved_mb": saved[1], "memory_share": round(saved[0] / saved[1], 2)}
    figures = race(ours.step, peer.step, 1, repeats=5) | memory
    return figures | {"error": error, "peer_layout": layout, **settings_of(model.hardware)}


if __name__ == "__main__":
    conclude("step", PEER, on_each_video(measure))
