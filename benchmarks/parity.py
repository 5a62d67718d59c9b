"""Our I3D and SlowFast beside PyTorchVideo's, with the same random weights and norm statistics.

`ratio` is the tolerance over the largest difference between any two features.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from actorlab.components.action.batches import Batch, Frames, Pick, Seating
from actorlab.components.action.released.reading import read_released
from benchmarks.harness import use_peer

TOLERANCE = 1e-4
PYTORCHVIDEO = ["pytorchvideo==0.1.5", "fvcore", "iopath", "portalocker", "tabulate", "termcolor", "yacs"]
BOXES = torch.tensor([[0, 10.0, 20, 120, 200], [0, 90, 5, 220, 150]])


def with_random_norms(model: nn.Module) -> nn.Module:
    """Scaled so that the features neither vanish nor explode, and an absolute tolerance means something."""
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm3d):
            module.weight.data.uniform_(*((0.1, 0.3) if name.endswith("norm_c") else (0.7, 1.1)))
            module.running_var.uniform_(0.7, 1.3)
            module.bias.data.normal_(0, 0.1)
            module.running_mean.normal_(0, 0.1)
        elif isinstance(module, nn.Conv3d):
            nn.init.kaiming_normal_(module.weight)
    return model.eval()


@torch.no_grad()
def compare(name: str, peer: nn.Module) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        torch.save({"model_state": peer.state_dict()}, Path(scratch, "peer.pyth"))
        tensors, card = read_released(Path(scratch, "peer.pyth"))
    detects, frames = name.endswith("detection"), 8 if name.startswith("i3d") else 32
    backbone = card.action.backbone.model_copy(update={"dilate": detects})
    changes = {
        "action": card.action.model_copy(update={"backbone": backbone}),
        "clip": card.clip.model_copy(update={"frames": frames}),
    }
    ours = card.model_copy(update=changes | {"classes": ("",) * len(tensors["classifier.bias"])}).build().eval()
    ours.load_state_dict(tensors)

    clip = torch.randint(256, (1, frames, 224, 224, 3), dtype=torch.uint8)
    theirs = ((clip / 255 - 0.45) / 0.225).permute(0, 4, 1, 2, 3)
    if name.startswith("slowfast"):
        theirs = [theirs[:, :, torch.linspace(0, 31, 8).long()], theirs]
    if detects:
        expected = peer(theirs, BOXES)
        found = ours(Batch(Frames([clip], [BOXES]), Seating.of([Pick(0, range(len(BOXES)), None)])))[0]
    else:
        maps = nn.Sequential(*peer.blocks[: 5 if isinstance(theirs, list) else 6])(theirs)
        expected = torch.cat([maps[0], maps[1].unflatten(2, (8, 4)).mean(3)], dim=1) if isinstance(maps, list) else maps
        found = ours.encoder.backbone(clip).permute(0, 4, 1, 2, 3)
    return {"error": float((found - expected).abs().max()), "largest_feature": round(float(expected.abs().max()), 2)}


def main() -> None:
    sys.path.append(str(use_peer("pytorchvideo", PYTORCHVIDEO)))
    from pytorchvideo.models import hub

    torch.manual_seed(0)
    peers = {
        "i3d_r50": {},
        "slowfast_r50": {},
        "slowfast_r101": {},
        "slowfast_r50_detection": {"head_activation": None},
    }
    results = {name: compare(name, with_random_norms(getattr(hub, name)(**options))) for name, options in peers.items()}
    ratio = TOLERANCE / max(one["error"] for one in results.values())
    print(json.dumps({"name": "parity", "ratio": round(ratio, 2), "tolerance": TOLERANCE, **results}))


if __name__ == "__main__":
    main()
