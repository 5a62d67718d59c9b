"""The `bank` stage, which trains the first-stage model and writes the long-term feature bank."""

from pathlib import Path

import pandas as pd

from actorlab.core.errors import UserError
from actorlab.core.paths import fresh_copy, staged_write
from actorlab.models.action.model import FIRST_STAGE_DIR, ActionModel, copy_model
from actorlab.models.action.train_set import extra_video_name, training_clips
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.pipeline.action_training import TRAINING_CODE, TRAINING_SECTIONS, train_model, training_files
from actorlab.pipeline.datasets import extra_dataset
from actorlab.pipeline.session import Session
from actorlab.pipeline.stage import Stage
from actorlab.runtime.ray.executor import map_on_cluster

ACTOR_ONLY = "action.scene=none", "action.bank={}", "action.interaction={}"


def write_bank(session: Session) -> Path:
    """Train the actor-only first stage, and write its features of everyone in the training and validation videos."""
    destination, has_bank = session.destination(STAGE.name), session.settings.action.has_bank
    # With no bank, the result is just its record. Through that, DVC retrains for new boxes only if training reads them.
    with session.writing(STAGE.name, destination) as draft:
        draft.mkdir()
        if has_bank:
            _copy_first_stage(session.changed(*ACTOR_ONLY), draft / FIRST_STAGE_DIR)
            _write_features(session, draft)
    print(f"The bank is in {destination}." if has_bank else "This model reads no bank.")
    return destination


def _copy_first_stage(actor_only: Session, destination: Path) -> None:
    cached = actor_only.cache / "first-stages" / actor_only.key("train-action")
    if not cached.exists():
        train_model(actor_only, "train-first-stage", [staged_write(cached)])
    with fresh_copy(cached) as trained:
        copy_model(trained, destination)


def _write_features(session: Session, folder: Path) -> None:
    prepared, train = session.prepared(), session.settings.train
    entries, drawn = dict(prepared.entries), training_clips(prepared.dataset, train, session.settings.seed).videos.video
    tables = []
    for split in ("train", "val"):
        people = session.changed(f"split={split}").proposals().people
        tables.append(people[people.video.isin(drawn)] if split in train.splits else people)
    for name in train.extra_data:
        extra = extra_dataset(session, name)
        people = ground_truth_boxes(extra.dataset.of_split("train"))
        tables.append(people.assign(video=extra_video_name(name, "") + people.video))
        entries |= {extra_video_name(name, video): entry for video, entry in extra.entries.items()}
    proposals, settings = pd.concat(tables, ignore_index=True), session.settings.action.bank
    if (kept := (proposals.score >= settings.threshold).sum()) < len(proposals) / 10:
        raise UserError(f"Only {kept:,} of {len(proposals):,} proposals reach action.bank.threshold. Lower it.")
    first_stage = ActionModel.load(folder / FIRST_STAGE_DIR)
    first_stage.write_bank(folder, proposals, entries, settings, session.features, map_on_cluster)


STAGE = Stage(
    name="bank",
    run=write_bank,
    make=write_bank,
    output="bank",
    sections=TRAINING_SECTIONS,
    code=(*TRAINING_CODE, "models/detection/sources.py"),
    files=training_files,
    extra_datasets=lambda settings: settings.train.extra_data,
    after=("prepare",),
    after_if={"propose": lambda settings: settings.trains_on_proposals},
)
