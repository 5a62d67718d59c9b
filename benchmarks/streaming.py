"""Peak memory of `actorlab predict` on an hour of video, beside six minutes of it.

`ratio` is the short run's peak over the long one's. The model has untrained weights, a bank and a memory.
"""

import json
import tempfile
from pathlib import Path

import torch

from actorlab.components.action.card import CARD, ModelCard
from actorlab.components.action.saved import FIRST_STAGE
from actorlab.components.data.sample import CLASSES
from actorlab.components.detection.ensemble import Ensemble, EnsembleCard
from actorlab.components.detection.rcnn.network import CascadeRCNN
from actorlab.components.detection.saved import CrowdDetector, DetectorCard
from actorlab.components.hardware import Hardware
from actorlab.components.inference.bundle import make_bundle
from actorlab.components.platform.scaffold import RECIPES
from actorlab.components.settings import load_settings
from actorlab.components.weights import save_model
from benchmarks.footage import generated, looped
from benchmarks.harness import cost_of, processor

CONTEXT = "action.bank={block: attention, threshold: 0, width: 64}", "action.interaction={blocks: PM, width: 64}"
PEOPLE = 5


def save_bundle(folder: Path) -> Path:
    torch.manual_seed(0)
    first, second = (load_settings(RECIPES / "sample.yaml", changes) for changes in (["action.scene=none"], CONTEXT))
    card = ModelCard(classes=CLASSES, clip=first.clip, action=first.action, full_precision=True)
    network = card.build()
    banked = card.model_copy(update={"action": second.action, "bank_width": network.actor_width})
    save_model(banked.build(), banked, CARD, folder / "model")
    save_model(network, card, CARD, folder / "model" / FIRST_STAGE)
    member = first.detector.members["near"]
    detector_card = DetectorCard(network=member.network, pictures=member.pictures, full_precision=True)
    detector = CrowdDetector(detector_card, CascadeRCNN(member.network, download=False), Hardware.find())
    ensemble = Ensemble(EnsembleCard(members={"near": {}}, threshold=0, max_people=PEOPLE), {"near": detector})
    make_bundle(folder / "model", ensemble, folder / "bundle")
    return folder / "bundle"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, runs = Path(scratch), {}
        bundle, source = save_bundle(folder), generated(folder / "source.mp4")
        for minutes in (6, 60):
            video = looped(source, minutes, folder / f"{minutes}.mp4")
            cost = cost_of("actorlab", "predict", bundle, video, "--out", folder / "out", "--ava", "--cvat")
            with (folder / "out/predictions.csv").open() as rows:
                assert sum(1 for _ in rows) > 60 * minutes * PEOPLE * len(CLASSES)
            runs[minutes] = {"peak_gb": cost.peak_gb, "seconds": cost.wall_seconds}
    ratio = round(runs[6]["peak_gb"] / runs[60]["peak_gb"], 3)
    print(json.dumps({"name": "streaming", "ratio": ratio, "minutes": runs, "cpu": processor()}))


if __name__ == "__main__":
    main()
