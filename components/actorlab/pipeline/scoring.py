"""Scoring action models on a session's videos: for `evaluate`, `register`, sweeps, `compare` and `promote`."""

import logging
from pathlib import Path

from actorlab.core.errors import UserError
from actorlab.data.dataset import Dataset
from actorlab.data.splits import split_units
from actorlab.evaluation.comparison import Bootstrap
from actorlab.evaluation.predictions import DEFAULT_THRESHOLD, Predictions
from actorlab.models.action.card import ModelCard
from actorlab.models.action.evaluator import ActionEvaluator
from actorlab.models.action.rescoring import Rescorer, RuleEffect
from actorlab.models.detection.proposals import Proposals
from actorlab.pipeline.session import Session
from actorlab.pipeline.stage import MODEL_CODE
from actorlab.runtime.ray.executor import map_on_cluster

SCORING_CODE = "pipeline/scoring.py", "models/action", *MODEL_CODE

log = logging.getLogger(__name__)


def make_evaluator(
    session: Session, card: ModelCard, proposals: Proposals | None = None, strict: bool = True
) -> ActionEvaluator:
    """Set up scoring on the session's split, by default on its proposals.

    Unless `strict`, the classes that the model lacks are left out, and are no error.
    """
    settings, prepared = session.settings, session.prepared()
    card.require_valid_evaluation(prepared, settings.store, settings.split)
    card.require_dense_keyframes(settings.propose.every > 1, "propose.every must be 1")
    proposals = proposals or session.proposals()
    truth = prepared.dataset.of_split(settings.split).at_keyframes(proposals.keyframes)
    scored = settings.evaluate.scored_classes(truth.classes, session.root)
    scored = [name for name in scored if strict or name in card.classes]
    return ActionEvaluator(truth, scored, settings.evaluate.protocol, card.classes, proposals.people, prepared.entries)


def predict_split(
    session: Session, evaluator: ActionEvaluator, model: Path, rescorer: Rescorer | None
) -> tuple[Predictions, list[RuleEffect]]:
    """Return a model's predictions, and what each rescoring rule did to them. Its probabilities are cached."""
    probabilities = evaluator.cached_probabilities(model, session.probabilities, session.features, map_on_cluster)
    return evaluator.predictions(probabilities, rescorer)


def make_bootstrap(session: Session, truth: Dataset) -> Bootstrap:
    """Return a bootstrap that resamples the units by which the dataset is split: groups, or else videos."""
    return Bootstrap.of(split_units(truth.videos, session.settings.data))


def make_rescorer(session: Session, model: Path) -> Rescorer:
    """Return the session's rescoring rules for a model. Those without a `strength` have yet to be fitted."""
    return Rescorer(session.settings.rescore, list(ModelCard.load(model).classes), session.root)


def fit_on_validation(session: Session, model: Path, rescorer: Rescorer) -> Predictions | None:
    """Fit the rescorer on the validation videos, and return the model's predictions there.

    Return None if those videos cannot test the model and no rule needs them.
    """
    card, validation = ModelCard.load(model), session.changed("split=val")
    proposals = None if card.final else validation.proposals()
    try:
        if card.final:
            raise UserError("This model was trained on the validation videos.")
        evaluator = make_evaluator(validation, card, proposals, strict=False)
    except UserError as error:
        if rescorer.settings.needs_fitting:
            raise UserError(f"{error} So each rescoring rule needs its `strength`.") from error
        log.warning("%s So no threshold is fitted, and each is %g.", error, DEFAULT_THRESHOLD)
        return None
    return predict_split(validation, evaluator, model, rescorer)[0]
