#!/usr/bin/env python3
"""Prepared clips and proposed boxes in, the long-term feature bank out."""

from pathlib import Path

import pandas as pd

from actorlab.cli.launch import Overrides, launch
from actorlab.cli.prepare import extra_data, prepared_data
from actorlab.cli.propose import proposals_for
from actorlab.cli.train_action import TRAINING_KEY, train_model, training_key
from actorlab.core.errors import UserError
from actorlab.core.places import as_it_is_now, writing
from actorlab.core.section import fingerprint
from actorlab.models.action.examples import extra_name
from actorlab.models.action.saved import FIRST_STAGE, ActionModel, copy_model
from actorlab.models.detection.sources import true_people
from actorlab.runtime.spreading import spread_on_cluster
from actorlab.runtime.stages import BANK
from actorlab.runtime.versioning import code_version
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
        train_model(actor_only, "train-first-stage", [writing(first_stage)])
    with as_it_is_now(first_stage) as trained:
        copy_model(trained, folder / FIRST_STAGE)

    entries = dict(prepared_data(workspace).entries)
    tables = [proposals_for(workspace.changed(f"split={split}")).people for split in ("train", "val")]
    for name in workspace.settings.train.extra_data:
        extra = extra_data(workspace, name)
        people = true_people(extra.dataset.of_split("train"))
        tables.append(people.assign(video=extra_name(name, "") + people.video))
        entries |= {extra_name(name, video): entry for video, entry in extra.entries.items()}
    proposals, settings = pd.concat(tables, ignore_index=True), workspace.settings.action.bank
    if (kept := (proposals.score >= settings.threshold).sum()) < len(proposals) / 10:
        raise UserError(f"Only {kept:,} of {len(proposals):,} proposals reach action.bank.threshold. Lower it.")
    ActionModel.load(folder / FIRST_STAGE).write_bank(
        folder, proposals, entries, settings, workspace.features, spread_on_cluster
    )


if __name__ == "__main__":
    launch(bank)
