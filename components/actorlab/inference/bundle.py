"""The bundle: the folder that a registered version holds, with all that is needed to predict."""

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
DEFAULT_DETECTOR, DEFAULT_DETECTOR_THRESHOLD = "facebook/detr-resnet-50", 0.8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bundle:
    """A loaded bundle: an action model, its detectors or both, with the rescoring rules and the thresholds."""

    model: ActionModel | None  # None for a detector alone, which has one class, `person`
    ensemble: Ensemble | None
    rescorer: Rescorer | None
    thresholds: dict[str, float]  # of every class, in the order of the score columns
    ids: dict[str, int | None]

    @classmethod
    def load(cls, folder: Path) -> Bundle:
        """Load a bundle, or a trained action model or detector. The folder is not needed afterwards."""
        ensemble = None
        if has_detector(folder):
            ensemble = Ensemble.load(folder / DETECTOR_FOLDER)
        elif (folder / DETECTOR_CARD).exists():
            ensemble = Ensemble.from_member(folder)
        model = ActionModel.load(folder) if (folder / MODEL_CARD_FILE).exists() or not ensemble else None
        classes, fallback = (list(model.card.classes), DEFAULT_THRESHOLD) if model else (["person"], 0.0)
        card = read_card(ClassesCard, folder / CLASSES_CARD) if (folder / CLASSES_CARD).exists() else ClassesCard()
        return cls(
            model,
            ensemble,
            Rescorer.load(folder / RESCORING_FOLDER, classes) if (folder / RESCORING_FOLDER).exists() else None,
            {name: card.thresholds.get(name, fallback) for name in classes},
            {name: card.ids.get(name) for name in classes},
        )

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the score columns."""
        return list(self.thresholds)

    def decide(self, scores: np.ndarray) -> np.ndarray:
        """Turn (people, classes) scores into booleans that say who does what.

        A score must be above its class's threshold. Of the mutually exclusive classes that are, only the best counts.
        """
        doing = scores > np.array(list(self.thresholds.values()))
        objective = self.model.card.objective if self.model else None
        exclusive = (*objective.exclusive, *objective.zero_shot) if objective else ()
        if columns := [column for column in exclusive if column < len(self.thresholds)]:
            best = np.where(doing, scores, -1)[:, columns].argmax(axis=1)
            doing[:, columns] &= np.arange(len(columns)) == best[:, None]
        return doing

    @property
    def store(self) -> StoreSettings:
        """The clip store settings of the videos that the model was trained on."""
        trained = self.model or self.ensemble
        assert trained
        return trained.card.store or StoreSettings()


class ClassesCard(Section):
    """The contents of a bundle's `classes.json`."""

    format_version: int = 1
    thresholds: dict[str, float] = {}  # noqa: RUF012  # only of the classes that validation could fit one for
    ids: dict[str, int | None] = {}  # noqa: RUF012  # the classes' ids in the imported labels


def make_bundle(
    action_model: Path | None,
    ensemble: Ensemble | None,
    bundle: Path,
    rescorer: Rescorer | None = None,
    classes: ClassesCard | None = None,
) -> None:
    """Create the folder `bundle` from a trained action model's folder, an ensemble of detectors, or both."""
    bundle.mkdir()
    if action_model:
        copy_model(action_model, bundle)
    if rescorer and rescorer.settings.rules:
        rescorer.save(bundle / RESCORING_FOLDER)
    if ensemble:
        ensemble.save(bundle / DETECTOR_FOLDER)
    if classes:
        (bundle / CLASSES_CARD).write_text(classes.model_dump_json(indent=2), encoding="utf-8")


def has_detector(folder: Path) -> bool:
    """Tell whether a bundle's folder includes detectors."""
    return (folder / DETECTOR_FOLDER / ENSEMBLE_CARD).exists()


def default_ensemble() -> Ensemble:
    """Load the pretrained detector that is used for a model with none of its own."""
    log.info("This model has no detector of its own, so %s is used.", DEFAULT_DETECTOR)
    card = EnsembleCard(members={"stock": MemberConfig()}, threshold=DEFAULT_DETECTOR_THRESHOLD)
    return Ensemble(card, {"stock": HubDetector(DEFAULT_DETECTOR)})
