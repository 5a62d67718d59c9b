"""Scoring whole models, detectors and rules included, on this workspace's videos: for `compare` and `promote`."""

from dataclasses import dataclass
from pathlib import Path

from actorlab.core.artifacts import read_card
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.evaluation.comparison import Comparison
from actorlab.evaluation.predictions import Predictions
from actorlab.inference.bundle import DETECTOR_FOLDER, RESCORING_FOLDER, has_detector
from actorlab.models.action.card import ModelCard
from actorlab.models.action.rescoring import Rescorer
from actorlab.models.detection.ensemble import ENSEMBLE_CARD, EnsembleCard
from actorlab.models.detection.proposals import Proposals, ProposalSources, Proposer
from actorlab.pipeline.scoring import make_evaluator, predict_split
from actorlab.pipeline.session import Session
from actorlab.reports.comparison import ComparisonRow, comparison_tables, write_comparison_report
from actorlab.runtime.ray.executor import map_on_cluster


@dataclass(frozen=True)
class Candidate:
    """A model in a comparison, with the name by which the user knows it."""

    name: str
    folder: Path

    @property
    def card(self) -> ModelCard:
        """The card of its action model."""
        return ModelCard.load(self.folder)

    @property
    def has_detector(self) -> bool:
        """Whether it carries a detector."""
        return has_detector(self.folder)


def score_candidates(session: Session, candidates: list[Candidate]) -> list[Predictions]:
    """Score each model on the classes that it knows."""
    shared = None if _all_have_detectors(candidates) else session.proposals()
    return [_score(session, candidate, shared) for candidate in candidates]


def write_comparison(
    session: Session, candidates: list[Candidate], comparison: Comparison, folder: Path
) -> dict[str, list[ComparisonRow]]:
    """Write the page that compares two models, and return its tables."""
    truth, tables = comparison.first.truth, comparison_tables(comparison)
    facts = {
        "A": candidates[0].name,
        "B": candidates[1].name,
        "Data": f"{len(truth.videos):,} {session.settings.split} videos, {len(truth.keyframes):,} keyframes",
        "Boxes": "each model's own" if _all_have_detectors(candidates) else session.proposal_sources.origin,
        "Protocol": comparison.first.protocol,
    }
    first, second = (candidate.card.classes for candidate in candidates)
    alone = {"A": [name for name in first if name not in second], "B": [name for name in second if name not in first]}
    cautions = [f"Left out, as only {side} knows them: {', '.join(names)}." for side, names in alone.items() if names]
    with atomic_write(folder) as draft:
        write_comparison_report(draft, comparison, tables, facts, cautions)
    return tables


def _all_have_detectors(candidates: list[Candidate]) -> bool:
    """Unless they do, all get the same boxes, as one might otherwise have the true boxes and another detected ones."""
    return all(candidate.has_detector for candidate in candidates)


def _score(session: Session, candidate: Candidate, shared: Proposals | None) -> Predictions:
    card, rules = candidate.card, candidate.folder / RESCORING_FOLDER
    if card.store not in (None, session.settings.store):  # it must see the pixels that it was trained on
        assert card.store
        session = session.changed(f"store={card.store.model_dump_json()}")
    try:
        card.require_valid_evaluation(session.prepared(), session.settings.store, session.settings.split)
        evaluator = make_evaluator(
            session, card, shared or _own_proposals(session, candidate.folder / DETECTOR_FOLDER), strict=False
        )
    except UserError as error:
        raise UserError(f"Cannot score {candidate.name} on these videos. {error}") from error
    rescorer = Rescorer.load(rules, list(card.classes)) if rules.exists() else None
    return predict_split(session, evaluator, candidate.folder, rescorer)[0]


def _own_proposals(session: Session, folder: Path) -> Proposals:
    card, settings = read_card(EnsembleCard, folder / ENSEMBLE_CARD), session.settings
    as_registered = card.model_dump(include={"threshold", "fusion_iou", "max_people"}) | {"boxes": "detector"}
    sources = ProposalSources.from_ensemble(card, folder, session.detections, map_on_cluster)
    proposer = Proposer(session.prepared(), sources, settings.propose.model_copy(update=as_registered))
    return proposer.proposals(settings.split, settings.store)
