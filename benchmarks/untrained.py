"""A model for `predict` with untrained weights: the sample's detector and backbone, with a bank and a memory."""

from pathlib import Path

import torch

from actorlab.config.settings import RECIPES, load_settings
from actorlab.data.sample import CLASSES
from actorlab.inference.bundle import make_bundle
from actorlab.models.action.card import MODEL_CARD_FILE, ModelCard
from actorlab.models.action.model import FIRST_STAGE_DIR
from actorlab.models.detection.detector import CrowdDetector, DetectorCard
from actorlab.models.detection.ensemble import Ensemble, EnsembleCard
from actorlab.models.detection.rcnn.network import CascadeRCNN
from actorlab.models.weights import save_model
from actorlab.training.hardware import Hardware

CONTEXT = "action.bank={block: attention, threshold: 0, width: 64}", "action.interaction={blocks: PM, width: 64}"


def save_bundle(folder: Path, people: int) -> Path:
    """Write a model that finds this many people on every keyframe, and return its folder."""
    torch.manual_seed(0)
    first, second = (load_settings(RECIPES / "sample.yaml", changes) for changes in (["action.scene=none"], CONTEXT))
    card = ModelCard(classes=CLASSES, clip=first.clip, action=first.action, full_precision=True)
    network = card.build()
    banked = card.model_copy(update={"action": second.action, "bank_width": network.actor_width})
    save_model(banked.build(), banked, MODEL_CARD_FILE, folder / "model")
    save_model(network, card, MODEL_CARD_FILE, folder / "model" / FIRST_STAGE_DIR)
    member = first.detector.members["near"]
    detector_card = DetectorCard(network=member.network, pictures=member.pictures, full_precision=True)
    detector = CrowdDetector(detector_card, CascadeRCNN(member.network, download=False), Hardware.detect())
    ensemble = Ensemble(EnsembleCard(members={"near": {}}, threshold=0, max_people=people), {"near": detector})
    make_bundle(folder / "model", ensemble, folder / "bundle")
    return folder / "bundle"
