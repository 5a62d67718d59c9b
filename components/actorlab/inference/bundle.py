"""What a registered version holds: an action model, its detectors, or both, and how to read their scores."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from actorlab.core.artifacts import read_card
from actorlab.core.section import Section
from actorlab.evaluation.predictions import DEFAULT_THRESHOLD
from actorlab.models.action.card import MODEL_CARD_FILE
from actorlab.models.action.model import ActionModel, copy_model
from actorlab.models.action.rescoring import Rescorer
from actorlab.models.detection.detector import DETECTOR_CARD, HubDetector
from actorlab.models.detection.ensemble import ENSEMBLE_CARD, Ensemble, EnsembleCard, MemberConfig
from actorlab.video.store import StoreSettings

DETECTOR_FOLDER, RESCORING_FOLDER, CLASSES_CARD = "detector", "rescoring", "classes.json"
STOCK_DETECTOR, STOCK_THRESHOLD = "facebook/detr-resnet-50", 0.8

log = logging.getLogger(__name__)


class ClassesCard(Section):
    format_version: int = 1
    thresholds: dict[str, float] = {}  # noqa: RUF012  # of the classes that validation could fit one for
    ids: dict[str, int | None] = {}  # noqa: RUF012  # in the labels that the dataset came from


def make_bundle(
    action_model: Path | None,
    ensemble: Ensemble | None,
    bundle: Path,
    rescorer: Rescorer | None = None,
    classes: ClassesCard | None = None,
) -> None:
    bundle.mkdir()
    if action_model:
        copy_model(action_model, bundle)
    if rescorer and rescorer.settings.rules:
        rescorer.save(bundle / RESCORING_FOLDER)
    if ensemble:
        ensemble.save(bundle / DETECTOR_FOLDER)
    if classes:
        (bundle / CLASSES_CARD).write_text(classes.model_dump_json(indent=2), encoding="utf-8")


@dataclass(frozen=True)
class Bundle:
    model: ActionModel | None  # a detector alone has one action, `person`
    ensemble: Ensemble | None
    rescorer: Rescorer | None
    thresholds: dict[str, float]  # of every class, in order: someone does an action whose score is above it
    ids: dict[str, int | None]

    @classmethod
    def load(cls, folder: Path) -> Bundle:
        """`folder` is a bundle, or a trained action model or detector. It may then go away."""
        ensemble = None
        if has_detector(folder):
            ensemble = Ensemble.load(folder / DETECTOR_FOLDER)
        elif (folder / DETECTOR_CARD).exists():
            ensemble = Ensemble.from_member(folder)
        model = ActionModel.load(folder) if (folder / MODEL_CARD_FILE).exists() or not ensemble else None
        classes, unfitted = (list(model.card.classes), DEFAULT_THRESHOLD) if model else (["person"], 0.0)
        card = read_card(ClassesCard, folder / CLASSES_CARD) if (folder / CLASSES_CARD).exists() else ClassesCard()
        return cls(
            model,
            ensemble,
            Rescorer.load(folder / RESCORING_FOLDER, classes) if (folder / RESCORING_FOLDER).exists() else None,
            {name: card.thresholds.get(name, unfitted) for name in classes},
            {name: card.ids.get(name) for name in classes},
        )

    @property
    def classes(self) -> list[str]:
        return list(self.thresholds)

    def decide(self, scores: np.ndarray) -> np.ndarray:
        """Which of (people, classes) are done: those above their thresholds, but of exclusive classes only the best."""
        doing = scores > np.array(list(self.thresholds.values()))
        exclusive = self.model.card.objective.exclusive if self.model else ()
        if rivals := [column for column in exclusive if column < len(self.thresholds)]:
            best = np.where(doing, scores, -1)[:, rivals].argmax(axis=1)
            doing[:, rivals] &= np.arange(len(rivals)) == best[:, None]
        return doing

    @property
    def store(self) -> StoreSettings:
        """Of the pixels that it was trained on."""
        trained = self.model or self.ensemble
        assert trained
        return trained.card.store or StoreSettings()


def has_detector(folder: Path) -> bool:
    return (folder / DETECTOR_FOLDER / ENSEMBLE_CARD).exists()


def default_ensemble() -> Ensemble:
    """For a model that carries no detector."""
    log.info("This model carries no detector; using %s.", STOCK_DETECTOR)
    card = EnsembleCard(members={"stock": MemberConfig()}, threshold=STOCK_THRESHOLD)
    return Ensemble(card, {"stock": HubDetector(STOCK_DETECTOR)})
