"""A training step of I3D-R50 with frozen norms on the CPU: two clips of 8 frames of 224x224, and SGD.

`memory_share` is of the tensors that a forward pass saves for the backward one, ours over the peer's. Each counts once,
and the parameters do not; our scaled copies of them do.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.harness import print_result, require_close, time_against_peer
from benchmarks.infer import logits_function, read_clips
from benchmarks.reference_models import CLASSES, PEER, hardware_facts, i3d_pair, tolerance
from benchmarks.videos import VideoCopies, on_each_video

CLIPS = 2
LABELS = torch.eye(CLIPS, CLASSES)


@dataclass
class Trainer:
    """One side's network with its optimiser."""

    network: nn.Module
    logits: Callable[[], Tensor]

    def __post_init__(self) -> None:
        self.trained = [one for one in self.network.parameters() if one.requires_grad]
        self._optimizer = torch.optim.SGD(self.trained, 1e-6, momentum=0.9, nesterov=True, fused=True)

    def loss(self) -> Tensor:
        """Return the loss on the fixed clips."""
        return functional.binary_cross_entropy_with_logits(self.logits(), LABELS)

    def step(self) -> None:
        """Take one optimiser step."""
        self.loss().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def first_layers_gradient(self) -> Tensor:
        """Return the first layer's gradient, which has passed through every other layer."""
        return torch.autograd.grad(self.loss(), self.trained[0])[0]

    def saved_megabytes(self) -> float:
        """Return the size of the tensors that a forward pass saves, without the parameters."""
        sizes = {}

        def record(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            self.loss()
        own = {tensor.untyped_storage().data_ptr() for tensor in self.network.state_dict().values()}
        return round(sum(size for address, size in sizes.items() if address not in own) / 1e6)


def measure(copies: VideoCopies) -> dict[str, object]:
    """Check that both sides have the same gradient, and compare their time and memory."""
    (model, reference), clips = i3d_pair(), read_clips(copies, CLIPS)
    ours = Trainer(model.network.train(), logits_function(model, clips))
    peer = Trainer(reference, lambda: reference.head(reference.features(clips)))
    gradients = ours.first_layers_gradient(), peer.first_layers_gradient()
    error = require_close("gradients", *gradients, 10 * tolerance(model.hardware))
    layout = reference.choose_layout(lambda: torch.autograd.grad(peer.loss(), peer.trained))
    saved = ours.saved_megabytes(), peer.saved_megabytes()
    for trainer in (ours, peer):  # the first step also makes the momentum
        trainer.step()
    memory = {"ours_saved_mb": saved[0], "peer_saved_mb": saved[1], "memory_share": round(saved[0] / saved[1], 2)}
    figures = time_against_peer(ours.step, peer.step, 1, repeats=5) | memory
    return figures | {"error": error, "peer_layout": layout, **hardware_facts(model.hardware)}


if __name__ == "__main__":
    print_result("step", PEER, on_each_video(measure))
