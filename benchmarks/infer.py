"""I3D-R50 on the CPU, from uint8 clips to logits: four clips of 8 frames of 224x224."""

from collections.abc import Callable

import numpy as np
import torch

from actorlab.models.action.batches import ActionBatch, ActorIndex, ClipSample, CropInputs
from actorlab.models.action.model import ActionModel
from actorlab.video.clips import FULL_FRAME, ViewSpec, crop_clip
from benchmarks.harness import print_result, require_close, time_against_peer
from benchmarks.reference_models import CLIP, PEER, hardware_facts, i3d_pair, tolerance
from benchmarks.videos import VideoCopies, on_each_video

CLIPS = 4


def read_clips(copies: VideoCopies, count: int) -> torch.Tensor:
    """Return evenly spaced clips, as uint8 (count, frames, 224, 224, 3)."""
    times = np.linspace(2, copies.stored.timeline.duration - 2, count)
    return torch.from_numpy(
        np.vstack([crop_clip(copies.stored, CLIP.times(t), FULL_FRAME[None], (224, 224), False) for t in times])
    )


def logits_function(model: ActionModel, clips: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Return a function that computes the model's logits on these clips."""
    batch = ActionBatch(
        CropInputs(clips), ActorIndex.of([ClipSample(n, np.array([n]), ViewSpec(224)) for n in range(len(clips))])
    )
    return model.hardware.autocast()(lambda: model.network(batch)[0])


@torch.no_grad()
def main() -> None:
    model, reference = i3d_pair()

    def measure(copies: VideoCopies) -> dict[str, object]:
        clips = read_clips(copies, CLIPS)
        ours, peer = logits_function(model, clips), lambda: reference.head(reference.features(clips))
        layout, error = (
            reference.choose_layout(peer),
            require_close("logits", ours(), peer(), tolerance(model.hardware)),
        )
        return time_against_peer(ours, peer, CLIPS, repeats=5) | {"error": error, "peer_layout": layout}

    print_result("infer", PEER, on_each_video(measure), **hardware_facts(model.hardware))


if __name__ == "__main__":
    main()
