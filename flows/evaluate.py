#!/usr/bin/env python3
"""A model and proposed boxes in, frame-mAP and a report out."""

import json
from pathlib import Path

from actorlab.components.action.card import ModelCard
from actorlab.components.action.rescoring.rescorer import Rescorer, identity_of
from actorlab.components.action.saved import ActionModel, model_hash
from actorlab.components.action.trial import Trial
from actorlab.components.atomic import replacing
from actorlab.components.data.profile import left_out_notes
from actorlab.components.errors import UserError
from actorlab.components.platform.spreading import spread_on_cluster
from actorlab.components.platform.stages import EVALUATE, PROPOSE
from actorlab.components.platform.tracking import MODEL_HASH, TrackedRun, metric_name, tracked, training_run
from actorlab.components.platform.workspace import Workspace
from actorlab.components.reports.evaluation import write_report, write_unscored_report
from actorlab.components.section import fingerprint
from actorlab.flows.launch import Overrides, launch
from actorlab.flows.prepare import prepared_data
from actorlab.flows.propose import proposals_for


def evaluate(overrides: Overrides = None) -> Path:
    """Score the model on the validation videos or, with `split=test`, on the test videos."""
    workspace = Workspace(overrides)
    settings, folder = workspace.settings, workspace.model_folder()
    card, identity, on_validation = ModelCard.load(folder), model_hash(folder), settings.split == "val"
    report = workspace.destination(EVALUATE) if on_validation else workspace.root / "reports" / settings.split
    if on_validation and card.final:
        with replacing(report) as draft:
            write_unscored_report(draft, settings.evaluate.protocol, identity)
        print("This model was trained on the validation videos too, so it has no score on them.")
        return report

    rescorer = _rescorer(workspace, folder) if on_validation else fitted_rescorer(workspace, folder)
    with tracked(workspace, "evaluate") as run:
        trial = _trial(workspace, folder)
        effects = trial.rescore(rescorer)
        if on_validation:
            _keep_strengths(workspace, folder, rescorer)
        scores = trial.scores()
        method = {
            "protocol": settings.evaluate.protocol,
            "split": settings.split,
            "boxes": workspace.lineup.origin,
            "videos": len(trial.truth.videos),
            "keyframes": len(trial.truth.keyframes),
            "every": settings.propose.every,
            "model": identity,
            "by_size": trial.by_size(),
            "rescoring": [effect._asdict() for effect in effects],
        }
        with replacing(report) as draft:
            write_report(draft, scores, method, trial.truth.manifest.left_out)

        per_class = {f"ap/{metric_name(name)}": ap for name, ap in scores.per_class.items()}
        run.report(0, {f"{settings.split}/{key}": value for key, value in {"map": scores.map, **per_class}.items()})
        run.tag(MODEL_HASH, identity)
        run.attach(report, "report")
        if report == workspace.root / EVALUATE.output and (trained := training_run(run.client, identity)):
            TrackedRun(run.client, trained.info.run_id).report(0, {"val/map": scores.map})  # to sort trainings by
    print(*left_out_notes(trial.truth.manifest.left_out), f"Scored the model in {folder}.", sep="\n")
    print(f"Frame-mAP {scores.map:.4f} on {settings.split}, with boxes from {method['boxes']}: {report / 'index.html'}")
    return report


def fitted_rescorer(workspace: Workspace, folder: Path) -> Rescorer:
    """With every strength set: as the settings give it, or as the validation videos choose it."""
    rescorer = _rescorer(workspace, folder)
    if all(rule.strength is not None for rule in rescorer.settings.rules):
        return rescorer
    if ModelCard.load(folder).final:
        raise UserError("This model was trained on the validation videos, so each rescoring rule needs its `strength`.")
    validation = workspace.changed("split=val")
    if not _strengths_file(validation, folder).exists():
        _trial(validation, folder).rescore(rescorer)
        _keep_strengths(validation, folder, rescorer)
    rescorer.settings = rescorer.settings.with_strengths(json.loads(_strengths_file(validation, folder).read_bytes()))
    return rescorer


def _trial(workspace: Workspace, folder: Path) -> Trial:
    settings, model, prepared = workspace.settings, ActionModel.load(folder), prepared_data(workspace)
    model.card.require_fair_test(prepared, settings.store, settings.split)
    model.card.require_context(settings.propose.every > 1, "propose.every must be 1")
    proposals = proposals_for(workspace)
    truth = prepared.dataset.of_split(settings.split).at(proposals.keyframes)
    scored = settings.evaluate.scored_classes(truth.classes, workspace.root)
    trial = Trial(truth, scored, settings.evaluate.protocol, model.card.classes)
    trial.run(model, proposals.people, prepared.entries, workspace.features, spread_on_cluster)
    return trial


def _rescorer(workspace: Workspace, folder: Path) -> Rescorer:
    return Rescorer(workspace.settings.rescore, list(ModelCard.load(folder).classes), workspace.root)


def _keep_strengths(workspace: Workspace, folder: Path, rescorer: Rescorer) -> None:
    if rescorer.settings.rules:
        with replacing(_strengths_file(workspace, folder)) as draft:
            draft.write_text(json.dumps([rule.strength for rule in rescorer.settings.rules]))


def _strengths_file(workspace: Workspace, folder: Path) -> Path:
    settings = workspace.settings
    inputs = workspace.key(PROPOSE), workspace.lineup.identity, model_hash(folder), settings.evaluate
    return workspace.cache / "strengths" / f"{fingerprint(*inputs, identity_of(settings.rescore, workspace.root))}.json"


if __name__ == "__main__":
    launch(evaluate)
