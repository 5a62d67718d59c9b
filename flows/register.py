#!/usr/bin/env python3
"""A trained model in, a version in MLflow's registry out."""

import tempfile
from pathlib import Path

from actorlab.components.action.saved import ModelCard, model_hash
from actorlab.components.detection.hub import detector_identity
from actorlab.components.inference.predictor import make_bundle
from actorlab.components.platform.mlflow_store import connected
from actorlab.components.platform.registry import ALIAS, BUNDLE, add_version, find_version
from actorlab.components.platform.tracking import MODEL_HASH, tracked, training_run
from actorlab.components.platform.workspace import Workspace
from actorlab.flows.launch import Overrides, launch


def register(overrides: Overrides = None) -> str:
    """Register the model with its detector, unless it is there already, and call it `candidate`."""
    workspace = Workspace(overrides)
    settings, folder = workspace.settings, workspace.model_folder()
    ModelCard.load(folder)
    identity = {
        MODEL_HASH: model_hash(folder),
        "actorlab.detector": f"{settings.propose.boxes}-{detector_identity(settings.propose.detector)}",
    }
    with connected(workspace.root) as client:
        version = find_version(client, settings.name, identity)
        if version is None:
            trained = training_run(client, identity[MODEL_HASH])
            lineage = {"actorlab.training_run": trained.info.run_id} if trained else {}
            with tracked(workspace, "register"), tempfile.TemporaryDirectory() as scratch:
                make_bundle(folder, settings.propose, Path(scratch, BUNDLE))
                version = add_version(settings.name, Path(scratch, BUNDLE), identity | lineage)
        client.set_registered_model_alias(settings.name, ALIAS, version)
    print(f"Version {version} of {settings.name}, from {folder}, is models:/{settings.name}@{ALIAS}.")
    return f"models:/{settings.name}/{version}"


if __name__ == "__main__":
    launch(register)
