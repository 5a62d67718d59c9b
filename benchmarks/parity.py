"""Our I3D and SlowFast beside PyTorchVideo's, with the same random weights and norm statistics.

`ratio` is the tolerance over the largest difference between any two features.
"""

import json

import torch
from torch import nn

from actorlab.models.action.batches import ActionBatch, ActorIndex, ClipSample, FrameInputs
from benchmarks.reference_models import convert_peer, peer_model

TOLERANCE = 1e-4
BOXES = torch.tensor([[0, 10.0, 20, 120, 200], [0, 90, 5, 220, 150]])


@torch.no_grad()
def compare(name: str, peer: nn.Module) -> dict[str, float]:
    """Return the largest difference between the peer's output and ours, with the same weights."""
    tensors, card = convert_peer(peer)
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
        found = ours(
            ActionBatch(FrameInputs([clip], [BOXES]), ActorIndex.of([ClipSample(0, range(len(BOXES)), None)]))
        )[0]
    else:
        maps = nn.Sequential(*peer.blocks[: 5 if isinstance(theirs, list) else 6])(theirs)
        expected = torch.cat([maps[0], maps[1].unflatten(2, (8, 4)).mean(3)], dim=1) if isinstance(maps, list) else maps
        found = ours.encoder.backbone(clip).permute(0, 4, 1, 2, 3)
    return {"error": float((found - expected).abs().max()), "largest_feature": round(float(expected.abs().max()), 2)}


def main() -> None:
    torch.manual_seed(0)
    peers = {
        "i3d_r50": {},
        "slowfast_r50": {},
        "slowfast_r101": {},
        "slowfast_r50_detection": {"head_activation": None},
    }
    results = {name: compare(name, peer_model(name, **options)) for name, options in peers.items()}
    ratio = TOLERANCE / max(one["error"] for one in results.values())
    print(json.dumps({"name": "parity", "ratio": round(ratio, 2), "tolerance": TOLERANCE, **results}))


if __name__ == "__main__":
    main()
