#!/usr/bin/env python3
"""Prepared clips in, an action model out."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import pandas as pd

from actorlab.cli.launch import Overrides, launch
from actorlab.core.artifacts import content_hash
from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.core.executor import Executor
from actorlab.core.paths import fresh_copy, remove_tree, share_with_nodes, staged_write
from actorlab.core.section import fingerprint
from actorlab.models.action.backbones.custom import read_backbone_code
from actorlab.models.action.feature_bank import StoredFeatureBank
from actorlab.models.action.init_checkpoint import InitCheckpoint
from actorlab.models.action.model import FIRST_STAGE_DIR, copy_model, model_hash
from actorlab.models.action.rescoring import Rescorer
from actorlab.models.action.task import ActionTask, TrainInputs
from actorlab.models.weights import fetch_weights
from actorlab.pipeline.resuming import attempt, checkpoints_of
from actorlab.pipeline.stages.prepare import extra_data, prepared_data
from actorlab.pipeline.stages.propose import proposals_for
from actorlab.runtime.layout import CACHE, code_version
from actorlab.runtime.mlflow.registry import local_copy
from actorlab.runtime.mlflow.tracking import MODEL_HASH, tracked
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.ray.training import TrainingSpec, train_on_cluster
from actorlab.runtime.stages import BANK, TRAIN_ACTION
from actorlab.runtime.workspace import Workspace

TRAINING_KEY = "training-key.txt"


def train_action(overrides: Overrides = None) -> Path:
    """Train the action model, and keep the weights that do best on the validation videos."""
    workspace = Workspace(overrides)
    bank = workspace.find(BANK) if workspace.settings.action.has_bank else None
    if workspace.settings.action.has_bank and bank is None:
        raise UserError("No bank has been made for this data and these settings. Run `dvc repro` or `actorlab bank`.")
    if bank and not bank_fits(workspace, bank):
        raise UserError(f"The bank in {bank} was made with other weights, code or detectors. Run `actorlab bank`.")
    destination = workspace.destination(TRAIN_ACTION)
    output, for_dvc = workspace.writing(TRAIN_ACTION, destination), "DVC_STAGE" in os.environ
    # A job leaves its model here, so that `dvc repro` records it, once, and need not train it again.
    handed_over = workspace.kept / "for-dvc" / fingerprint(training_key(workspace), code_version())
    if for_dvc and handed_over.exists():
        with fresh_copy(handed_over) as model, output as draft:
            copy_model(model, draft)
        remove_tree(handed_over)
        print(f"The model that a job trained is now in {destination}.")
    else:
        copies = [staged_write(handed_over)] if workspace.storage and not for_dvc else []
        train_model(workspace, "train-action", [output, *copies], bank)
        print(f"Trained the model in {destination}.")
    return destination


def train_model(
    workspace: Workspace, flow: str, outputs: Sequence[AbstractContextManager[Path]], bank_folder: Path | None = None
) -> None:
    """Each of `outputs` yields a folder to make, which gets the model."""
    settings, task = workspace.settings, action_task(workspace, bank_folder, map_on_cluster)
    with (
        checkpoints_of(workspace, training_key(workspace)) as folder,
        tracked(workspace, flow, attempt(folder)) as run,
        scratch_folder() as model,
    ):

        def keep(best: Path) -> None:  # before the wait for MLflow, if that is down
            assemble(best, bank_folder, model)
            for output in outputs:
                with output as draft:
                    copy_model(model, draft)

        train_on_cluster([TrainingSpec(settings.name, task, settings.train, settings.seed, folder, run, keep)])
        run.tag(MODEL_HASH, model_hash(model))
        run.attach(model, "model")


def action_task(workspace: Workspace, bank_folder: Path | None, spread: Executor) -> ActionTask:
    settings, prepared, start = workspace.settings, prepared_data(workspace), _start(workspace)
    # `evaluate` would find these mistakes too, but only after the training.
    Rescorer(settings.rescore, prepared.dataset.classes, workspace.root)
    settings.evaluate.scored_classes(prepared.dataset.classes, workspace.root)
    supplies = TrainInputs(
        workspace.root,
        workspace.features,
        InitCheckpoint.open(start, settings.action) if start else None,
        {name: extra_data(workspace, name) for name in settings.train.extra_data},
        training_proposals(workspace),
        StoredFeatureBank(share_with_nodes(bank_folder, workspace.kept / "banks"), settings.action.bank)
        if bank_folder
        else None,
        spread,
    )
    card = settings.model_card(prepared, supplies, model_hash(bank_folder / FIRST_STAGE_DIR) if bank_folder else None)
    return ActionTask(prepared, card, settings.train, supplies, settings.seed)


def assemble(weights: Path, bank_folder: Path | None, model: Path) -> None:
    """A model carries the first stage that fills its bank."""
    copy_model(weights, model)
    if bank_folder:
        copy_model(bank_folder / FIRST_STAGE_DIR, model / FIRST_STAGE_DIR)


def bank_fits(workspace: Workspace, folder: Path) -> bool:
    return (folder / TRAINING_KEY).read_text().strip() == training_key(workspace)


def training_key(workspace: Workspace) -> str:
    """Of all that decides the weights but our own code: the data, the settings, and the files that they name."""
    settings, start = workspace.settings, _start(workspace)
    code = read_backbone_code(settings.action.backbone.name, workspace.root)
    detectors = workspace.lineup.identity if settings.trains_on_proposals else None
    files = [
        content_hash(path) for path in (start, workspace.root / settings.action.backbone.name) if path and path.exists()
    ]
    return fingerprint(workspace.key(TRAIN_ACTION, settings.for_fingerprint()), files, code, detectors)


def training_proposals(workspace: Workspace) -> pd.DataFrame | None:
    if workspace.settings.train.detected is None:
        return None
    train, looks_around = workspace.settings.train, workspace.settings.action.uses_temporal_context
    splits, every = train.splits, 1 if looks_around else train.every
    return pd.concat(
        proposals_for(workspace.changed(f"split={split}", f"propose.every={every}")).people for split in splits
    )


def _start(workspace: Workspace) -> Path | None:
    address = workspace.settings.action.start_from
    if address and address.startswith("models:/"):
        return local_copy(address, workspace.root / CACHE / "registered")
    return fetch_weights(address, workspace.root) if address else None


if __name__ == "__main__":
    launch(train_action)
