"""The `evaluate` stage, which computes a model's frame-mAP on the proposed boxes and writes a report."""

from pathlib import Path

from actorlab.config.settings import Settings
from actorlab.data.profile import left_out_notes
from actorlab.evaluation.predictions import Predictions
from actorlab.models.action.card import ModelCard
from actorlab.models.action.model import model_hash
from actorlab.pipeline.scoring import (
    SCORING_CODE,
    fit_on_validation,
    make_bootstrap,
    make_evaluator,
    make_rescorer,
    predict_split,
)
from actorlab.pipeline.session import Session
from actorlab.pipeline.stage import RECORD, Stage
from actorlab.reports.evaluation import write_evaluation_report, write_unscored_report
from actorlab.runtime.mlflow.tracking import MODEL_HASH, TrackedRun, metric_names, tracked, training_run


def evaluate(session: Session) -> None:
    """Score the model on the validation videos or, with `split=test`, on the test videos."""
    settings, model = session.settings, session.model_folder()
    card, identity, split = ModelCard.load(model), model_hash(model), settings.split
    report = session.destination(STAGE.name) if split == "val" else session.root / "reports" / split
    if split == "val" and card.final:
        with session.writing(STAGE.name, report, publish=False) as draft:
            write_unscored_report(draft, settings.evaluate.protocol, identity)
        print("This model was trained on the validation videos too, so it has no score on them.")
        return

    rescorer = make_rescorer(session, model)
    if split != "val" and rescorer.settings.needs_fitting:
        fit_on_validation(session, model, rescorer)
    with tracked(session, STAGE.name) as run:
        evaluator = make_evaluator(session, card)
        predictions, effects = predict_split(session, evaluator, model, rescorer)
        frame_map, truth, boxes = predictions.metrics.map, predictions.truth, session.proposal_sources.origin
        method = {
            "protocol": settings.evaluate.protocol,
            "split": split,
            "boxes": boxes,
            "videos": len(truth.videos),
            "keyframes": len(truth.keyframes),
            "every": settings.propose.every,
            "model": identity,
            "rescoring": [effect._asdict() for effect in effects],
        }
        with session.writing(STAGE.name, report, publish=False) as draft:
            write_evaluation_report(draft, predictions, make_bootstrap(session, truth), method, evaluator.entries)
        _log_metrics(run, predictions, split)
        run.tag(MODEL_HASH, identity)
        run.attach(report, "report")
        if report == session.output(STAGE.name) and (trained := training_run(run.client, identity)):
            TrackedRun(run.client, trained.info.run_id).report(0, {"val/map": frame_map})  # to sort trainings by
    print(*left_out_notes(truth.manifest.left_out), f"Scored the model in {model}.", sep="\n")
    print(f"Frame-mAP {frame_map:.4f} on {split}, with boxes from {boxes}: {report / 'index.html'}")


def _log_metrics(run: TrackedRun, predictions: Predictions, split: str) -> None:
    per_class = predictions.metrics.per_class
    keys = {name: f"{split}/ap/{key}" for name, key in metric_names(predictions.truth.classes).items()}
    run.report(0, {f"{split}/map": predictions.metrics.map} | {keys[name]: ap for name, ap in per_class.items()})
    for name in per_class:
        if not keys[name].endswith(f"/{name}"):  # MLflow would not take the name as it is written
            run.tag(keys[name], name)


def _scoring_files(settings: Settings, root: Path) -> list[str | None]:
    """Name the masks and the scene model of the rescoring rules, and the label map of the classes to score."""
    classes = settings.evaluate.classes
    places = [rule.mask or settings.rescore.scene_model for rule in settings.rescore.places]
    return [*places, classes if isinstance(classes, str) else None]


STAGE = Stage(
    name="evaluate",
    run=evaluate,
    output="reports/val",
    dvc_outputs={"outs": ["reports/val/index.html", f"reports/val/{RECORD}"], "metrics": ["reports/val/metrics.json"]},
    sections=("rescore", "evaluate"),
    arguments={"split": "val", "model": "models/action"},
    code=("reports", *SCORING_CODE),
    files=_scoring_files,
    after=("prepare", "propose", "train-action"),
)
