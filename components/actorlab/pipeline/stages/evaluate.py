#!/usr/bin/env python3
"""A model and proposed boxes in, frame-mAP and a report out."""

import logging
from pathlib import Path

from actorlab.cli.launch import Overrides, TrustCode, launch
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.data.dataset import Dataset
from actorlab.data.profile import left_out_notes
from actorlab.data.splits import split_units
from actorlab.evaluation.comparison import Bootstrap
from actorlab.evaluation.predictions import DEFAULT_THRESHOLD, Predictions
from actorlab.models.action.card import ModelCard
from actorlab.models.action.evaluator import ActionEvaluator
from actorlab.models.action.model import model_hash
from actorlab.models.action.rescoring import Rescorer, RuleEffect
from actorlab.models.detection.proposals import Proposals
from actorlab.pipeline.stages.prepare import prepared_data
from actorlab.pipeline.stages.propose import proposals_for
from actorlab.reports.evaluation import write_evaluation_report, write_unscored_report
from actorlab.runtime.mlflow.tracking import MODEL_HASH, TrackedRun, metric_names, tracked, training_run
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.stages import EVALUATE
from actorlab.runtime.workspace import Workspace

log = logging.getLogger("actorlab")


def evaluate(overrides: Overrides = None, trust_code: TrustCode = False) -> Path:
    """Score the model on the validation videos or, with `split=test`, on the test videos."""
    workspace = Workspace(overrides)
    settings, folder = workspace.settings, workspace.model_folder(trust_code)
    card, identity, on_validation = ModelCard.load(folder), model_hash(folder), settings.split == "val"
    report = workspace.destination(EVALUATE) if on_validation else workspace.root / "reports" / settings.split
    if on_validation and card.final:
        with atomic_write(report) as draft:
            write_unscored_report(draft, settings.evaluate.protocol, identity)
        print("This model was trained on the validation videos too, so it has no score on them.")
        return report

    rescorer = unfitted_rescorer(workspace, folder) if on_validation else fitted_rescorer(workspace, folder)
    with tracked(workspace, "evaluate") as run:
        exam = exam_for(workspace, card)
        answers, effects = answers_to(workspace, exam, folder, rescorer)
        scores, truth = answers.metrics, answers.truth
        method = {
            "protocol": settings.evaluate.protocol,
            "split": settings.split,
            "boxes": workspace.lineup.origin,
            "videos": len(truth.videos),
            "keyframes": len(truth.keyframes),
            "every": settings.propose.every,
            "model": identity,
            "rescoring": [effect._asdict() for effect in effects],
        }
        with atomic_write(report) as draft:
            write_evaluation_report(draft, answers, bootstrap_for(workspace, truth), method, exam.entries)

        keys = {name: f"{settings.split}/ap/{key}" for name, key in metric_names(truth.classes).items()}
        run.report(0, {f"{settings.split}/map": scores.map} | {keys[name]: ap for name, ap in scores.per_class.items()})
        for name in scores.per_class:
            if not keys[name].endswith(f"/{name}"):
                run.tag(keys[name], name)
        run.tag(MODEL_HASH, identity)
        run.attach(report, "report")
        if report == workspace.root / EVALUATE.output and (trained := training_run(run.client, identity)):
            TrackedRun(run.client, trained.info.run_id).report(0, {"val/map": scores.map})  # to sort trainings by
    print(*left_out_notes(truth.manifest.left_out), f"Scored the model in {folder}.", sep="\n")
    print(f"Frame-mAP {scores.map:.4f} on {settings.split}, with boxes from {method['boxes']}: {report / 'index.html'}")
    return report


def exam_for(
    workspace: Workspace, card: ModelCard, proposals: Proposals | None = None, strict: bool = True
) -> ActionEvaluator:
    """By default on the workspace's proposals. Unless `strict`, classes that the model lacks are left out."""
    settings, prepared = workspace.settings, prepared_data(workspace)
    card.require_valid_evaluation(prepared, settings.store, settings.split)
    card.require_dense_keyframes(settings.propose.every > 1, "propose.every must be 1")
    proposals = proposals or proposals_for(workspace)
    truth = prepared.dataset.of_split(settings.split).at_keyframes(proposals.keyframes)
    scored = settings.evaluate.scored_classes(truth.classes, workspace.root)
    scored = [name for name in scored if strict or name in card.classes]
    return ActionEvaluator(truth, scored, settings.evaluate.protocol, card.classes, proposals.people, prepared.entries)


def answers_to(
    workspace: Workspace, exam: ActionEvaluator, folder: Path, rescorer: Rescorer | None
) -> tuple[Predictions, list[RuleEffect]]:
    return exam.predictions(
        exam.cached_probabilities(folder, workspace.chances, workspace.features, map_on_cluster), rescorer
    )


def bootstrap_for(workspace: Workspace, truth: Dataset) -> Bootstrap:
    return Bootstrap.of(split_units(truth.videos, workspace.settings.data))


def unfitted_rescorer(workspace: Workspace, folder: Path) -> Rescorer:
    return Rescorer(workspace.settings.rescore, list(ModelCard.load(folder).classes), workspace.root)


def fitted_rescorer(workspace: Workspace, folder: Path) -> Rescorer:
    """With every strength set: as the settings give it, or as the validation videos choose it."""
    rescorer = unfitted_rescorer(workspace, folder)
    if rescorer.settings.needs_fitting:
        validated(workspace, folder, rescorer)
    return rescorer


def validated(workspace: Workspace, folder: Path, rescorer: Rescorer) -> Predictions | None:
    """The model's answers on the validation videos, to which the rescorer is fitted. None if they cannot test it."""
    card, validation = ModelCard.load(folder), workspace.changed("split=val")
    proposals = None if card.final else proposals_for(validation)
    try:
        if card.final:
            raise UserError("This model was trained on the validation videos.")
        exam = exam_for(validation, card, proposals, strict=False)
    except UserError as error:
        if rescorer.settings.needs_fitting:
            raise UserError(f"{error} So each rescoring rule needs its `strength`.") from error
        log.warning("%s So no threshold is fitted, and each is %g.", error, DEFAULT_THRESHOLD)
        return None
    return answers_to(validation, exam, folder, rescorer)[0]


if __name__ == "__main__":
    launch(evaluate)
