#!/usr/bin/env python3
"""A model and proposed boxes in, frame-mAP and a report out."""

from pathlib import Path

from actorlab.components.action.saved import ActionModel, model_hash
from actorlab.components.atomic import replacing
from actorlab.components.data.profile import left_out_notes
from actorlab.components.errors import UserError
from actorlab.components.metrics.frame_map import frame_map
from actorlab.components.platform.stages import EVALUATE
from actorlab.components.platform.tracking import MODEL_HASH, TrackedRun, metric_name, tracked, training_run
from actorlab.components.platform.workspace import Workspace
from actorlab.components.reports.evaluation import write_report
from actorlab.flows.launch import Overrides, launch
from actorlab.flows.prepare import prepared_data
from actorlab.flows.propose import proposals_for


def evaluate(overrides: Overrides = None) -> Path:
    """Score the model on the validation videos or, with `split=test`, on the test videos."""
    workspace = Workspace(overrides)
    settings, folder = workspace.settings, workspace.model_folder()
    model, prepared = ActionModel.load(folder), prepared_data(workspace)
    model.card.require_fair_test(prepared, settings.store, settings.split)
    proposals = proposals_for(workspace)
    truth, people = prepared.dataset.of_split(settings.split).at(proposals.keyframes), proposals.people
    if not truth.action_matrix().any():
        raise UserError(f"No action is labelled on the {settings.split} keyframes, so there is nothing to score.")

    with tracked(workspace, "evaluate") as run:
        action_scores = model.score(people, prepared.entries, truth.labelled_matrix(people.video))
        scores = frame_map(truth, people, action_scores, settings.evaluate.protocol)
        identity = model_hash(folder)
        method = {
            "protocol": settings.evaluate.protocol,
            "split": settings.split,
            "boxes": proposals.card.origin,
            "videos": len(truth.videos),
            "keyframes": len(truth.keyframes),
            "every": settings.propose.every,
            "model": identity,
        }
        on_validation = settings.split == "val"
        report = workspace.destination(EVALUATE) if on_validation else workspace.root / "reports" / settings.split
        with replacing(report) as draft:
            write_report(draft, scores, method, truth.manifest.left_out)

        per_class = {f"ap/{metric_name(name)}": ap for name, ap in scores.per_class.items()}
        run.report(0, {f"{settings.split}/{key}": value for key, value in {"map": scores.map, **per_class}.items()})
        run.tag(MODEL_HASH, identity)
        run.attach(report, "report")
        if report == workspace.root / EVALUATE.output and (trained := training_run(run.client, identity)):
            TrackedRun(run.client, trained.info.run_id).report(0, {"val/map": scores.map})  # to sort trainings by
    print(*left_out_notes(truth.manifest.left_out), f"Scored the model in {folder}.", sep="\n")
    print(f"Frame-mAP {scores.map:.4f} on {settings.split}, with boxes from {method['boxes']}: {report / 'index.html'}")
    return report


if __name__ == "__main__":
    launch(evaluate)
