#!/usr/bin/env python3
"""Prepared clips in, an action model out."""

import shutil
from pathlib import Path

from actorlab.components.action.saved import model_hash
from actorlab.components.action.task import ActionTask
from actorlab.components.platform.stages import TRAIN_ACTION
from actorlab.components.platform.tracking import MODEL_HASH, tracked
from actorlab.components.platform.workers import Training, train_on_cluster
from actorlab.components.platform.workspace import Workspace
from actorlab.flows.launch import Overrides, launch
from actorlab.flows.prepare import prepared_data


def train_action(overrides: Overrides = None) -> Path:
    """Train Context-Aware RCNN, and keep the weights that do best on the validation videos."""
    workspace = Workspace(overrides)
    settings = workspace.settings
    prepared = prepared_data(workspace)
    task = ActionTask(prepared, settings.model_card(prepared), settings.train)
    essence = settings.model_copy(update={"train": settings.train.essence()})
    destination = workspace.destination(TRAIN_ACTION)

    def keep(best: Path) -> None:
        with workspace.writing(TRAIN_ACTION, destination) as draft:
            shutil.copytree(best, draft)

    with (
        workspace.checkpoints(workspace.key(TRAIN_ACTION, essence)) as folder,
        tracked(workspace, "train-action") as run,
    ):
        train_on_cluster([Training(settings.name, task, settings.train, settings.seed, folder, run, keep)])
        run.tag(MODEL_HASH, model_hash(destination))
        run.attach(destination, "model")
    print(f"Trained the model in {destination}.")
    return destination


if __name__ == "__main__":
    launch(train_action)
