"""From a video file to the actions of 20 people on a keyframe, with I3D-R50 on crops and the scene.

We call `predict`. The peer works as the paper does: each box reads its own clip, and runs its own pass over the scene.
It has PyTorchVideo's network, and JPEG frames that are made before the clock starts. Both are given the boxes.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import actorlab
from actorlab.data.tables import BOX
from actorlab.models.action.card import MODEL_CARD_FILE
from actorlab.models.weights import save_model
from actorlab.video.clips import CropParams, to_pixel_boxes
from actorlab.video.store import StoreSettings
from benchmarks.harness import print_result, require_close, time_against_peer
from benchmarks.reference_models import CLIP, PEER, hardware_facts, i3d_pair
from benchmarks.videos import VideoCopies, on_each_video, read_crops

PEOPLE, SECONDS = 20, 2.0
TOLERANCE = 0.05  # of the logits: the peer's pixels have been through JPEG
STORE_480P = StoreSettings(max_short_side=480)  # as the JPEGs are


@torch.no_grad()
def main() -> None:
    model, reference = i3d_pair(scene=True)
    with tempfile.TemporaryDirectory() as folder:
        save_model(
            model.network, model.card.model_copy(update={"store": STORE_480P}), MODEL_CARD_FILE, Path(folder, "model")
        )
        predictor = actorlab.load(Path(folder, "model"))
    corners = np.random.default_rng(0).uniform(0, (0.9, 0.7), (PEOPLE, 2))
    boxes = np.hstack([corners, corners + np.array([0.1, 0.3])])
    view = CropParams.for_view(CLIP, CLIP.test_views()[0], boxes)

    def measure(copies: VideoCopies) -> dict[str, object]:
        size, numbers = (
            (copies.stored.width, copies.stored.height),
            copies.stored.timeline.frame_at(CLIP.times(SECONDS)),
        )

        def ours() -> torch.Tensor:
            rows = predictor.predict(copies.source, boxes=pd.DataFrame(boxes, columns=BOX).assign(seconds=SECONDS))
            return torch.tensor(rows.score.to_numpy()).view(PEOPLE, -1).logit()

        def one_box(box: np.ndarray) -> torch.Tensor:
            rectangles = to_pixel_boxes(np.vstack([box, view.scene_box(*size)]), *size)
            crops = torch.from_numpy(read_crops(copies.frames, numbers, rectangles, 224, flip=False))
            return reference.head(reference.features(crops).flatten())

        def peer() -> torch.Tensor:
            return torch.stack(list(map(one_box, view.people)))

        layout = reference.choose_layout(lambda: one_box(view.people[0]))
        error = require_close("logits", ours(), peer(), TOLERANCE)
        return time_against_peer(ours, peer, 1, repeats=3) | {"error": error, "peer_layout": layout}

    print_result("crowd", f"{PEER}, a box at a time", on_each_video(measure), **hardware_facts(model.hardware))


if __name__ == "__main__":
    main()
