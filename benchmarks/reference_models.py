"""PyTorchVideo's models as references, and our models with the same weights."""

import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from actorlab.models.action.card import ModelCard
from actorlab.models.action.converters.convert import convert_checkpoint
from actorlab.models.action.model import ActionModel
from actorlab.models.action.network import ActionSettings
from actorlab.models.weights import StateDict
from actorlab.training.hardware import Hardware
from actorlab.video.clips import ClipSettings
from benchmarks.harness import PYTORCHVIDEO, add_peer_to_path

PEER = "PyTorchVideo 0.1.5"
CLIP = ClipSettings(frames=8, stride=8, size=224)  # what i3d_r50 is made for
CLASSES = 80


def peer_model(name: str, **options: object) -> nn.Module:
    """Build one of PyTorchVideo's models with random weights and norm statistics."""
    add_peer_to_path("pytorchvideo", PYTORCHVIDEO)
    vars(torch.jit).setdefault("script", lambda function: function)  # fvcore calls it on import; torch 2.16 has none
    from pytorchvideo.models import hub

    return with_random_norms(getattr(hub, name)(**options))


def with_random_norms(model: nn.Module) -> nn.Module:
    """Randomise the weights and norms so that features neither vanish nor explode, as absolute tolerances need."""
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm3d):
            module.weight.data.uniform_(*((0.1, 0.3) if name.endswith("norm_c") else (0.7, 1.1)))
            module.running_var.uniform_(0.7, 1.3)
            module.bias.data.normal_(0, 0.1)
            module.running_mean.normal_(0, 0.1)
        elif isinstance(module, nn.Conv3d):
            nn.init.kaiming_normal_(module.weight)
    return model.eval()


def convert_peer(peer: nn.Module) -> tuple[StateDict, ModelCard]:
    """Convert the peer's weights as `import-weights` would, and return them with their card."""
    with tempfile.TemporaryDirectory() as scratch:
        torch.save({"model_state": peer.state_dict()}, Path(scratch, "peer.pyth"))
        return convert_checkpoint(Path(scratch, "peer.pyth"))


class PeerI3D(nn.Module):
    """PyTorchVideo's `i3d_r50` with frozen norms and a linear head. It runs in the same precision as ours."""

    def __init__(self, whole: nn.Module, head: nn.Linear, hardware: Hardware) -> None:
        super().__init__()
        self.body, self.head, self._hardware = nn.Sequential(*whole.blocks[:6]), head, hardware
        self._layout = torch.contiguous_format
        for module in self.body.modules():
            if isinstance(module, nn.BatchNorm3d):
                module.requires_grad_(False)

    def features(self, clips: Tensor) -> Tensor:
        """Map uint8 (clips, frames, height, width, 3) to pooled features of (clips, channels)."""
        pixels = clips.permute(0, 4, 1, 2, 3).to(torch.float32, memory_format=self._layout)
        with self._hardware.autocast():
            return self.body(pixels.div_(255 * 0.225).sub_(0.45 / 0.225)).mean((2, 3, 4), dtype=torch.float32)

    def choose_layout(self, work: Callable[[], object]) -> str:
        """Switch to the memory format in which this work is faster, and return its name."""

        def seconds(layout: torch.memory_format) -> float:
            self._use(layout)
            return min(timeit.repeat(work, number=1, repeat=2))

        self._use(min((torch.contiguous_format, torch.channels_last_3d), key=seconds))
        return str(self._layout)

    def _use(self, layout: torch.memory_format) -> None:
        self._layout = layout
        self.body.to(memory_format=layout)


def i3d_pair(scene: bool = False) -> tuple[ActionModel, PeerI3D]:
    """Return our I3D and the peer's, on the CPU, with the same weights and a classifier of AVA's size."""
    torch.manual_seed(0)
    whole = peer_model("i3d_r50")
    tensors, card = convert_peer(whole)
    backbone = card.action.backbone.model_copy(update={"dilate": False})
    action = ActionSettings(backbone=backbone, scene="concat" if scene else "none", dropout=0)
    card = ModelCard(classes=tuple(map(str, range(CLASSES))), clip=CLIP, action=action, blueprint=card.blueprint)
    head = nn.Linear(2048 * (1 + scene), CLASSES)
    tensors |= {f"classifier.{name}": tensor for name, tensor in head.state_dict().items()}
    ours = ActionModel.of(card, tensors)
    return ours, PeerI3D(whole, head, ours.hardware)


def hardware_facts(hardware: Hardware) -> dict[str, object]:
    """Return the thread count and the precision, for the result line."""
    return {"threads": torch.get_num_threads(), "precision": "bf16" if hardware.bf16 else "fp32"}


def tolerance(hardware: Hardware) -> float:
    """Return the relative error that the hardware's precision allows."""
    return 5e-2 if hardware.bf16 else 1e-3
