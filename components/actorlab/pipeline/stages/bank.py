#!/usr/bin/env python3
"""Prepared clips and proposed boxes in, the long-term feature bank out."""

from pathlib import Path

import pandas as pd

from actorlab.cli.launch import Overrides, launch
from actorlab.core.errors import UserError
from actorlab.core.paths import fresh_copy, staged_write
from actorlab.core.section import fingerprint
from actorlab.models.action.model import FIRST_STAGE_DIR, ActionModel, copy_model
from actorlab.models.action.train_set import extra_video_name
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.pipeline.stages.prepare import extra_data, prepared_data
from actorlab.pipeline.stages.propose import proposals_for
from actorlab.pipeline.stages.train_action import TRAINING_KEY, train_model, training_key
from actorlab.runtime.layout import code_version
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.stages import BANK
from actorlab.runtime.workspace import Workspace

ACTOR_ONLY = ("action.scene=none", "action.bank={}", "action.interaction={}")


def bank(overrides: Overrides = None) -> Path:
    """Train the actor-only first stage, and write its features of everyone in the training and validation videos."""
    return write_bank(Workspace(overrides))


def write_bank(workspace: Workspace) -> Path:
    destination, wanted = workspace.destination(BANK), workspace.settings.action.has_bank
    with workspace.writing(BANK, destination) as draft:
        draft.mkdir()
        # Through this file, DVC retrains for new detectors, starting weights or extra data only if training reads them.
        (draft / TRAINING_KEY).write_text(training_key(workspace) + "\n")
        if wanted:
            _fill(workspace, draft)
    print(f"The bank is in {destination}." if wanted else "This model reads no bank.")
    return destination


def _fill(workspace: Workspace, folder: Path) -> None:
    actor_only = workspace.changed(*ACTOR_ONLY)
    first_stage = workspace.kept / "first-stages" / fingerprint(training_key(actor_only), code_version())
    if not first_stage.exists():
        train_model(actor_only, "train-first-stage", [staged_write(first_stage)])
    with fresh_copy(first_stage) as trained:
        copy_model(trained, folder / FIRST_STAGE_DIR)

    entries = dict(prepared_data(workspace).entries)
    tables = [proposals_for(workspace.changed(f"split={split}")).people for split in ("train", "val")]
    for name in workspace.settings.train.extra_data:
        extra = extra_data(workspace, name)
        people = ground_truth_boxes(extra.dataset.of_split("train"))
        tables.append(people.assign(video=extra_video_name(name, "") + people.video))
        entries |= {extra_video_name(name, video): entry for video, entry in extra.entries.items()}
    proposals, settings = pd.concat(tables, ignore_index=True), workspace.settings.action.bank
    if (kept := (proposals.score >= settings.threshold).sum()) < len(proposals) / 10:
        raise UserError(f"Only {kept:,} of {len(proposals):,} proposals reach action.bank.threshold. Lower it.")
    ActionModel.load(folder / FIRST_STAGE_DIR).write_bank(
        folder, proposals, entries, settings, workspace.features, map_on_cluster
    )


if __name__ == "__main__":
    launch(bank)
