#!/usr/bin/env python3
"""Prepared clips in, an action model out."""

from pathlib import Path

import pandas as pd

from actorlab.components.action.backbones.custom import workspace_code
from actorlab.components.action.bank import StoredBank
from actorlab.components.action.features import Spread
from actorlab.components.action.rescoring.rescorer import Rescorer
from actorlab.components.action.saved import FIRST_STAGE, copy_model, model_hash
from actorlab.components.action.starting import Start
from actorlab.components.action.task import ActionTask, Supplies
from actorlab.components.atomic import replacing
from actorlab.components.errors import UserError
from actorlab.components.platform.registry import local_copy
from actorlab.components.platform.spreading import spread_on_cluster
from actorlab.components.platform.stages import BANK, TRAIN_ACTION
from actorlab.components.platform.tracking import MODEL_HASH, tracked
from actorlab.components.platform.workers import Training, train_on_cluster
from actorlab.components.platform.workspace import Workspace, attempt, mark
from actorlab.components.section import fingerprint
from actorlab.components.weights import content_hash, fetch
from actorlab.flows.launch import Overrides, launch
from actorlab.flows.prepare import extra_data, prepared_data
from actorlab.flows.propose import proposals_for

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
    train_model(workspace, destination, "train-action", bank)
    print(f"Trained the model in {destination}.")
    return destination


def train_model(workspace: Workspace, destination: Path, flow: str, bank_folder: Path | None = None) -> None:
    settings, task = workspace.settings, action_task(workspace, bank_folder, spread_on_cluster)

    def keep(best: Path) -> None:
        with replacing(destination) as draft:
            assemble(best, bank_folder, draft)
            mark(draft, workspace.key(TRAIN_ACTION))

    with workspace.checkpoints(training_key(workspace)) as folder, tracked(workspace, flow, attempt(folder)) as run:
        train_on_cluster([Training(settings.name, task, settings.train, settings.seed, folder, run, keep)])
        run.tag(MODEL_HASH, model_hash(destination))
        run.attach(destination, "model")


def action_task(workspace: Workspace, bank_folder: Path | None, spread: Spread) -> ActionTask:
    settings, prepared, start = workspace.settings, prepared_data(workspace), _start(workspace)
    # `evaluate` would find these mistakes too, but only after the training.
    Rescorer(settings.rescore, prepared.dataset.classes, workspace.root)
    settings.evaluate.scored_classes(prepared.dataset.classes, workspace.root)
    supplies = Supplies(
        workspace.root,
        workspace.features,
        Start.open(start, settings.action) if start else None,
        {name: extra_data(workspace, name) for name in settings.train.extra_data},
        training_proposals(workspace),
        StoredBank(bank_folder, settings.action.bank) if bank_folder else None,
        spread,
    )
    card = settings.model_card(prepared, supplies, model_hash(bank_folder / FIRST_STAGE) if bank_folder else None)
    return ActionTask(prepared, card, settings.train, supplies, settings.seed)


def assemble(weights: Path, bank_folder: Path | None, model: Path) -> None:
    """A model carries the first stage that fills its bank."""
    copy_model(weights, model)
    if bank_folder:
        copy_model(bank_folder / FIRST_STAGE, model / FIRST_STAGE)


def bank_fits(workspace: Workspace, folder: Path) -> bool:
    return (folder / TRAINING_KEY).read_text().strip() == training_key(workspace)


def training_key(workspace: Workspace) -> str:
    """Of all that decides the weights but our own code: the data, the settings, and the files that they name."""
    settings, start = workspace.settings, _start(workspace)
    code = workspace_code(settings.action.backbone.name, workspace.root)
    detectors = workspace.lineup.identity if settings.trains_on_proposals else None
    files = [
        content_hash(path) for path in (start, workspace.root / settings.action.backbone.name) if path and path.exists()
    ]
    return fingerprint(workspace.key(TRAIN_ACTION, settings.essence()), files, code, detectors)


def training_proposals(workspace: Workspace) -> pd.DataFrame | None:
    if workspace.settings.train.detected is None:
        return None
    train, looks_around = workspace.settings.train, workspace.settings.action.looks_at_other_seconds
    splits, every = train.splits, 1 if looks_around else train.every
    return pd.concat(
        proposals_for(workspace.changed(f"split={split}", f"propose.every={every}")).people for split in splits
    )


def _start(workspace: Workspace) -> Path | None:
    address = workspace.settings.action.start_from
    if address and address.startswith("models:/"):
        return local_copy(address, workspace.cache / "registered")
    return fetch(address, workspace.root) if address else None


if __name__ == "__main__":
    launch(train_action)
