#!/usr/bin/env python3
"""A trained model in, a version in MLflow's registry out."""

from collections.abc import Callable
from pathlib import Path

from actorlab.cli.launch import Overrides, TrustCode, launch
from actorlab.core.section import fingerprint
from actorlab.inference.bundle import ClassesCard, make_bundle
from actorlab.models.action.model import model_hash
from actorlab.models.action.rescoring import rescoring_fingerprint
from actorlab.models.detection.ensemble import Ensemble
from actorlab.pipeline.stages.evaluate import unfitted_rescorer, validated
from actorlab.pipeline.stages.prepare import prepared_data
from actorlab.pipeline.stages.propose import proposals_for
from actorlab.runtime.mlflow.registry import ALIAS, register_once
from actorlab.runtime.mlflow.tracking import MODEL_HASH
from actorlab.runtime.stages import PROPOSE
from actorlab.runtime.workspace import Workspace


def register(overrides: Overrides = None, trust_code: TrustCode = False) -> str:
    """Register the model with its detector and thresholds, unless it is there already, and call it `candidate`."""
    workspace = Workspace([*(overrides or ()), "split=val"])
    name, folder = workspace.settings.name, workspace.model_folder(trust_code)
    version = register_once(workspace, name, *plan_version(workspace, folder))
    print(f"Version {version} of {name}, from {folder}, is models:/{name}@{ALIAS}.")
    return f"models:/{name}/{version}"


def plan_version(workspace: Workspace, folder: Path) -> tuple[dict[str, str], Callable[[Path], None]]:
    """Fit the rules and thresholds of the model in `folder`. Return the version's tags, and what writes its bundle."""
    rescorer = unfitted_rescorer(workspace, folder)
    answers = validated(workspace, folder, rescorer)
    classes = ClassesCard(
        thresholds=answers.matches.thresholds() if answers else {},
        ids=prepared_data(workspace).dataset.manifest.classes,
    )
    models = workspace.lineup.models
    card = proposals_for(workspace).card.ensemble if models else None
    detector = fingerprint(card, [source.identity for source in models.values()])

    def bundle(destination: Path) -> None:
        finders = {member: source.detector for member, source in models.items()}
        make_bundle(folder, Ensemble(card, finders) if card else None, destination, rescorer, classes)

    identity = {
        MODEL_HASH: model_hash(folder),
        "actorlab.detector": detector,
        "actorlab.rescoring": rescoring_fingerprint(rescorer.settings, workspace.root),
        # By what they were fitted on, as their last digits differ from one machine to another.
        "actorlab.thresholds": fingerprint(workspace.key(PROPOSE), workspace.settings.evaluate),
    }
    return identity, bundle


if __name__ == "__main__":
    launch(register)
