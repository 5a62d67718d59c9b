"""I3D-R50 on the CPU, from uint8 clips to logits: four clips of 8 frames of 224x224."""

from collections.abc import Callable

import numpy as np
import torch

from actorlab.models.action.batches import ActionBatch, ActorIndex, ClipSample, CropInputs
from actorlab.models.action.model import ActionModel
from actorlab.video.clips import FULL_FRAME, ViewSpec, crop_clip
from benchmarks.harness import conclude, race, require_same
from benchmarks.jpegs import Copies, on_each_video
from benchmarks.reference_models import CLIP, PEER, i3d_twins, settings_of, tolerance

CLIPS = 4


def clips_of(copies: Copies, count: int) -> torch.Tensor:
    times = np.linspace(2, copies.stored.timeline.duration - 2, count)
    return torch.from_numpy(
        np.vstack([crop_clip(copies.stored, CLIP.times(t), FULL_FRAME[None], (224, 224), False) for t in times])
    )


def logits_of(model: ActionModel, clips: torch.Tensor) -> Callable[[], torch.Tensor]:
    batch = ActionBatch(
        CropInputs(clips), ActorIndex.of([ClipSample(n, np.array([n]), ViewSpec(224)) for n in range(len(clips))])
    )
    return model.hardware.autocast()(lambda: model.network(batch)[0])


@torch.no_grad()
def main() -> None:
    model, twin = i3d_twins()

    def measure(copies: Copies) -> dict[str, object]:
        clips = clips_of(copies, CLIPS)
        ours, peer = logits_of(model, clips), lambda: twin.head(twin.features(clips))
        layout, error = twin.choose_layout(peer), require_same("logits", ours(), peer(), tolerance(model.hardware))
        return race(ours, peer, CLIPS, repeats=5) | {"error": error, "peer_layout": layout}

    conclude("infer", PEER, on_each_video(measure), **settings_of(model.hardware))


if __name__ == "__main__":
    main()
