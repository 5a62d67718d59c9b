"""Scoring whole models, detectors and rules included, on this workspace's videos: for `compare` and `promote`."""

from dataclasses import dataclass
from pathlib import Path

from actorlab.cli.evaluate import answers_to, exam_for
from actorlab.cli.prepare import prepared_data
from actorlab.cli.propose import proposals_for
from actorlab.core.atomic import replacing
from actorlab.core.errors import UserError
from actorlab.evaluation.answers import Answers
from actorlab.evaluation.comparison import Comparison
from actorlab.inference.bundle import DETECTOR, RESCORING, carries_detector
from actorlab.models.action.card import ModelCard
from actorlab.models.action.rescoring.rescorer import Rescorer
from actorlab.models.detection.ensemble import ENSEMBLE_CARD, EnsembleCard
from actorlab.models.detection.lineup import Lineup
from actorlab.models.detection.proposals import Proposals, Proposer
from actorlab.models.weights import read_card
from actorlab.reports.comparison import Row, tables_of, write_comparison
from actorlab.runtime.spreading import spread_on_cluster
from actorlab.runtime.workspace import Workspace


@dataclass(frozen=True)
class Entrant:
    name: str
    folder: Path

    @property
    def card(self) -> ModelCard:
        return ModelCard.load(self.folder)

    @property
    def has_detector(self) -> bool:
        return carries_detector(self.folder)


def score_all(workspace: Workspace, entrants: list[Entrant]) -> list[Answers]:
    """Each on the classes that it knows. What is known of a model on these very videos is not computed again."""
    shared = None if _find_their_own(entrants) else proposals_for(workspace)
    return [_score(workspace, entrant, shared) for entrant in entrants]


def report_on(
    workspace: Workspace, entrants: list[Entrant], comparison: Comparison, folder: Path
) -> dict[str, list[Row]]:
    truth, tables = comparison.first.truth, tables_of(comparison)
    facts = {
        "A": entrants[0].name,
        "B": entrants[1].name,
        "Data": f"{len(truth.videos):,} {workspace.settings.split} videos, {len(truth.keyframes):,} keyframes",
        "Boxes": "each model's own" if _find_their_own(entrants) else workspace.lineup.origin,
        "Protocol": comparison.first.protocol,
    }
    first, second = (entrant.card.classes for entrant in entrants)
    alone = {"A": [name for name in first if name not in second], "B": [name for name in second if name not in first]}
    cautions = [f"Left out, as only {side} knows them: {', '.join(names)}." for side, names in alone.items() if names]
    with replacing(folder) as draft:
        write_comparison(draft, comparison, tables, facts, cautions)
    return tables


def _find_their_own(entrants: list[Entrant]) -> bool:
    """Otherwise one might be given the true boxes, while the other has to look for them."""
    return all(entrant.has_detector for entrant in entrants)


def _score(workspace: Workspace, entrant: Entrant, shared: Proposals | None) -> Answers:
    card, rules = entrant.card, entrant.folder / RESCORING
    if card.store not in (None, workspace.settings.store):  # it must see the pixels that it was trained on
        assert card.store
        workspace = workspace.changed(f"store={card.store.model_dump_json()}")
    try:
        card.require_fair_test(prepared_data(workspace), workspace.settings.store, workspace.settings.split)
        exam = exam_for(workspace, card, shared or _own_proposals(workspace, entrant.folder / DETECTOR), strict=False)
    except UserError as error:
        raise UserError(f"Cannot score {entrant.name} on these videos. {error}") from error
    rescorer = Rescorer.load(rules, list(card.classes)) if rules.exists() else None
    return answers_to(workspace, exam, entrant.folder, rescorer)[0]


def _own_proposals(workspace: Workspace, folder: Path) -> Proposals:
    card, settings = read_card(EnsembleCard, folder / ENSEMBLE_CARD), workspace.settings
    as_registered = card.model_dump(include={"threshold", "fusion_iou", "max_people"}) | {"boxes": "detector"}
    lineup = Lineup.of_ensemble(card, folder, workspace.detections, spread_on_cluster)
    proposer = Proposer(prepared_data(workspace), lineup, settings.propose.model_copy(update=as_registered))
    return proposer.proposals(settings.split, settings.store)
