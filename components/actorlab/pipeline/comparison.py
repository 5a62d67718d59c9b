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
from actorlab.pipeline.stages.evaluate import answers_to, exam_for
from actorlab.pipeline.stages.prepare import prepared_data
from actorlab.pipeline.stages.propose import proposals_for
from actorlab.reports.comparison import ComparisonRow, comparison_tables, write_comparison_report
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.workspace import Workspace


@dataclass(frozen=True)
class Candidate:
    name: str
    folder: Path

    @property
    def card(self) -> ModelCard:
        return ModelCard.load(self.folder)

    @property
    def has_detector(self) -> bool:
        return has_detector(self.folder)


def score_all(workspace: Workspace, candidates: list[Candidate]) -> list[Predictions]:
    """Each on the classes that it knows. What is known of a model on these very videos is not computed again."""
    shared = None if _find_their_own(candidates) else proposals_for(workspace)
    return [_score(workspace, candidate, shared) for candidate in candidates]


def report_on(
    workspace: Workspace, candidates: list[Candidate], comparison: Comparison, folder: Path
) -> dict[str, list[ComparisonRow]]:
    truth, tables = comparison.first.truth, comparison_tables(comparison)
    facts = {
        "A": candidates[0].name,
        "B": candidates[1].name,
        "Data": f"{len(truth.videos):,} {workspace.settings.split} videos, {len(truth.keyframes):,} keyframes",
        "Boxes": "each model's own" if _find_their_own(candidates) else workspace.lineup.origin,
        "Protocol": comparison.first.protocol,
    }
    first, second = (candidate.card.classes for candidate in candidates)
    alone = {"A": [name for name in first if name not in second], "B": [name for name in second if name not in first]}
    cautions = [f"Left out, as only {side} knows them: {', '.join(names)}." for side, names in alone.items() if names]
    with atomic_write(folder) as draft:
        write_comparison_report(draft, comparison, tables, facts, cautions)
    return tables


def _find_their_own(candidates: list[Candidate]) -> bool:
    """Otherwise one might be given the true boxes, while the other has to look for them."""
    return all(candidate.has_detector for candidate in candidates)


def _score(workspace: Workspace, candidate: Candidate, shared: Proposals | None) -> Predictions:
    card, rules = candidate.card, candidate.folder / RESCORING_FOLDER
    if card.store not in (None, workspace.settings.store):  # it must see the pixels that it was trained on
        assert card.store
        workspace = workspace.changed(f"store={card.store.model_dump_json()}")
    try:
        card.require_valid_evaluation(prepared_data(workspace), workspace.settings.store, workspace.settings.split)
        exam = exam_for(
            workspace, card, shared or _own_proposals(workspace, candidate.folder / DETECTOR_FOLDER), strict=False
        )
    except UserError as error:
        raise UserError(f"Cannot score {candidate.name} on these videos. {error}") from error
    rescorer = Rescorer.load(rules, list(card.classes)) if rules.exists() else None
    return answers_to(workspace, exam, candidate.folder, rescorer)[0]


def _own_proposals(workspace: Workspace, folder: Path) -> Proposals:
    card, settings = read_card(EnsembleCard, folder / ENSEMBLE_CARD), workspace.settings
    as_registered = card.model_dump(include={"threshold", "fusion_iou", "max_people"}) | {"boxes": "detector"}
    lineup = ProposalSources.from_ensemble(card, folder, workspace.detections, map_on_cluster)
    proposer = Proposer(prepared_data(workspace), lineup, settings.propose.model_copy(update=as_registered))
    return proposer.proposals(settings.split, settings.store)
