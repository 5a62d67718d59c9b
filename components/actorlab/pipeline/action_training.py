"""Training an action model from a session's settings. The `bank` and `train-action` stages and sweeps share this."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from actorlab.config.settings import Settings
from actorlab.core.atomic import scratch_folder
from actorlab.core.executor import Executor
from actorlab.core.paths import share_with_nodes
from actorlab.models.action.backbones.custom import read_backbone_code
from actorlab.models.action.feature_bank import StoredFeatureBank
from actorlab.models.action.init_checkpoint import InitCheckpoint
from actorlab.models.action.model import FIRST_STAGE_DIR, copy_model, model_hash
from actorlab.models.action.rescoring import Rescorer
from actorlab.models.action.task import ActionTask, TrainInputs
from actorlab.models.action.train_set import ActionTrainSettings
from actorlab.pipeline import version1
from actorlab.pipeline.checkpoints import attempt_id, claim_checkpoints
from actorlab.pipeline.datasets import extra_dataset
from actorlab.pipeline.session import Session
from actorlab.pipeline.stage import MODEL_CODE, write_record
from actorlab.runtime.mlflow.tracking import INPUTS_KEY, MODEL_HASH, tracked
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.ray.training import TrainingSpec, train_on_cluster

TRAINING_SECTIONS = "seed", "clip", "action", "train"
TRAINING_CODE = "pipeline/action_training.py", "config/settings.py", "models/action", *MODEL_CODE

log = logging.getLogger(__name__)


def training_files(settings: Settings, root: Path) -> list[str | None]:
    """Name the starting weights, and the backbone's folder or source files."""
    backbone = settings.action.backbone
    if backbone.kind != "custom":
        return [settings.action.start_from, *(part.name for part in backbone.parts)]
    sources: list[str | None] = [*read_backbone_code(backbone.name, root)]
    with suppress(ImportError, ValueError):  # building the backbone explains a name that cannot be imported
        if not sources and (installed := find_spec(backbone.name.partition(":")[0])):
            sources = [installed.origin]
    return [settings.action.start_from, *sources]


def train_model(session: Session, kind: str, outputs: Sequence[AbstractContextManager[Path]]) -> None:
    """Train the action model in an MLflow run of this `kind`. Each of `outputs` yields a folder to make for it."""
    settings, key, bank = session.settings, session.key("train-action"), find_bank(session)
    task, train = action_training(session, bank, map_on_cluster)
    with (
        claim_checkpoints(session, key, version1.resumable_key(session, bank)) as checkpoints,
        tracked(session, kind, attempt_id(checkpoints)) as run,
        scratch_folder() as model,
    ):

        def save(best: Path) -> None:  # before any wait for MLflow, if that is down
            assemble_model(best, bank, model)
            for output in outputs:
                with output as draft:
                    copy_model(model, draft)

        train_on_cluster([TrainingSpec(settings.name, task, train, settings.seed, checkpoints, run, save)])
        write_record(model, key, session.lineage("train-action"))
        run.tag(MODEL_HASH, model_hash(model))
        run.tag(INPUTS_KEY, key)
        run.attach(model, "model")


def find_bank(session: Session) -> Path | None:
    """Return the result of the `bank` stage, if the model reads a bank."""
    if not session.settings.action.has_bank:
        return None
    with session.result("bank") as folder:
        return folder


def action_training(session: Session, bank: Path | None, executor: Executor) -> tuple[ActionTask, ActionTrainSettings]:
    """Return what the training loop needs: the action model's task, and settings whose schedule fits its samples."""
    settings, prepared, start = session.settings, session.prepared(), session.starting_weights()
    # `evaluate` would find mistakes in these settings too, but only after the training.
    Rescorer(settings.rescore, prepared.dataset.classes, session.root)
    settings.evaluate.scored_classes(prepared.dataset.classes, session.root)
    inputs = TrainInputs(
        session.root,
        session.features,
        InitCheckpoint.open(start, settings.action) if start else None,
        {name: extra_dataset(session, name) for name in settings.train.extra_data},
        training_proposals(session),
        StoredFeatureBank(share_with_nodes(bank, session.cache / "banks"), settings.action.bank) if bank else None,
        executor,
    )
    card = settings.model_card(prepared, inputs, model_hash(bank / FIRST_STAGE_DIR) if bank else None)
    task = ActionTask(prepared, card, settings.train, inputs, settings.seed)
    samples = len(task.pool.loss_terms)
    train = settings.train.with_schedule_for(samples)
    if settings.train.epochs is not None:
        epochs = train.steps * train.batch / samples
        log.info("Training for %d steps, which is %.1f epochs of %d samples.", train.steps, epochs, samples)
    return task, train


def assemble_model(weights: Path, bank: Path | None, destination: Path) -> None:
    """Copy a trained model, together with the first-stage model that fills its bank."""
    copy_model(weights, destination)
    if bank:
        copy_model(bank / FIRST_STAGE_DIR, destination / FIRST_STAGE_DIR)


def training_proposals(session: Session) -> pd.DataFrame | None:
    """Return the detected people on the training keyframes, if the model is trained on detected boxes."""
    train = session.settings.train
    if train.detected is None:
        return None
    every = 1 if session.settings.action.uses_temporal_context else train.every
    sessions = [session.changed(f"split={split}", f"propose.every={every}") for split in train.splits]
    return pd.concat(one.proposals().people for one in sessions)
