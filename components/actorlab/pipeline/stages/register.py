"""The `register` stage, which adds a model with its detector, rules and thresholds to MLflow's registry."""

from collections.abc import Callable
from pathlib import Path

from actorlab.core.atomic import atomic_write
from actorlab.core.section import fingerprint
from actorlab.inference.bundle import ClassesCard, make_bundle
from actorlab.models.action.model import model_hash
from actorlab.models.action.rescoring import rescoring_fingerprint
from actorlab.models.detection.ensemble import Ensemble
from actorlab.pipeline.scoring import SCORING_CODE, fit_on_validation, make_rescorer
from actorlab.pipeline.session import Session
from actorlab.pipeline.stage import Stage, recorded_key
from actorlab.runtime.mlflow.registry import ALIAS, is_registered, register_once
from actorlab.runtime.mlflow.tracking import INPUTS_KEY, MODEL_HASH

# Neither git nor DVC keeps this file, so in a clone, whose registry is empty, DVC runs the stage again.
RECEIPT = "runs/registered.txt"


def register(session: Session) -> None:
    """Register the model with its detector and thresholds, unless it is there already, and call it `candidate`."""
    session = session.changed("split=val")
    name, model = session.settings.name, session.model_folder()
    lineage = {INPUTS_KEY: key} if (key := recorded_key(model)) else {}
    version = register_once(session, name, *plan_version(session, model), lineage)
    if session.dvc_stage == STAGE.name:
        with atomic_write(session.root / RECEIPT) as draft:
            draft.write_text(f"{name} {model_hash(model)}\n")
    print(f"Version {version} of {name}, from {model}, is models:/{name}@{ALIAS}.")


def plan_version(session: Session, model: Path) -> tuple[dict[str, str], Callable[[Path], None]]:
    """Fit a model's rules and thresholds. Return the tags that identify its version, and what writes its bundle."""
    settings, rescorer = session.settings, make_rescorer(session, model)
    predictions = fit_on_validation(session, model, rescorer)
    classes = ClassesCard(
        thresholds=predictions.matches.thresholds() if predictions else {},
        ids=session.prepared().dataset.manifest.classes,
    )
    sources = session.proposal_sources.models
    card = session.proposals().card.ensemble if sources else None

    def write_bundle(destination: Path) -> None:
        detectors = {member: source.detector for member, source in sources.items()}
        make_bundle(model, Ensemble(card, detectors) if card else None, destination, rescorer, classes)

    scored_classes = settings.evaluate.scored_classes(list(classes.ids), session.root)
    identity = {
        MODEL_HASH: model_hash(model),
        "actorlab.detector": fingerprint(card, [source.identity for source in sources.values()]),
        "actorlab.rescoring": rescoring_fingerprint(rescorer.settings, session.root),
        # They are identified by what they were fitted on, as their last digits differ between machines.
        "actorlab.thresholds": fingerprint(session.key("propose"), settings.evaluate.protocol, scored_classes),
    }
    return identity, write_bundle


STAGE = Stage(
    name="register",
    run=register,
    dvc_outputs={"outs": [{RECEIPT: {"cache": False}}]},
    sections=("name", "rescore", "evaluate"),
    arguments={"model": "models/action"},
    code=("inference", *SCORING_CODE),
    after=("train-detector", "propose", "train-action", "evaluate"),
    is_unregistered=lambda session: (
        not is_registered(session.root, session.settings.name, model_hash(session.output("train-action")))
    ),
)
