"""A model for `predict` with untrained weights: the sample's detector and backbone, with a bank and a memory."""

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

CONTEXT = "action.bank={block: attention, threshold: 0, width: 64}", "action.interaction={blocks: PM, width: 64}"


def save_bundle(folder: Path, people: int) -> Path:
    """It finds this many people on every keyframe."""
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
    ensemble = Ensemble(EnsembleCard(members={"near": {}}, threshold=0, max_people=people), {"near": detector})
    make_bundle(folder / "model", ensemble, folder / "bundle")
    return folder / "bundle"
