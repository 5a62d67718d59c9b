#!/usr/bin/env python3
"""A space of settings in; the best of them, and pictures of the rest, out."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.cli.launch import Overrides, launch
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.paths import RemotePath, remove_tree
from actorlab.core.section import fingerprint
from actorlab.pipeline.resuming import checkpoints_of
from actorlab.pipeline.sweep import Swept, fingerprint_space, subject_of
from actorlab.reports.sweep import write_sweep_report
from actorlab.runtime.environment import job_has_working_dir
from actorlab.runtime.layout import code_version
from actorlab.runtime.mlflow.sweep_runs import SweepRuns
from actorlab.runtime.mlflow.tracking import tracked
from actorlab.runtime.params_file import write_params
from actorlab.runtime.ray.sweep import run_sweep
from actorlab.runtime.workspace import Workspace
from actorlab.tuning.settings import format_point
from actorlab.tuning.trial_store import TrialStore

TRIALS = "trials"


def sweep(
    overrides: Overrides = None,
    apply: Annotated[bool, typer.Option("--apply", help="Write the winner into params.yaml.")] = False,
) -> Path:
    """Try the settings in `sweep.space`, and stop the weak trials early. Run it again to go on after a break."""
    if apply and job_has_working_dir():
        raise UserError(
            "A job cannot write your params.yaml. When it has ended, run the same sweep with --apply there."
        )
    workspace = Workspace([*(overrides or ()), "split=val"])
    settings, subject = workspace.settings.sweep, subject_of(workspace)
    # Without the number of trials, so that raising it adds to the same sweep.
    key = fingerprint(fingerprint_space(subject), settings.model_dump(exclude={"trials"}), code_version())
    folder = workspace.root / "runs" / f"sweep-{key[:10]}"
    for point in subject.shared_points():
        subject.prepare(point)

    with checkpoints_of(workspace, key) as checkpoints, tracked(workspace, "sweep", resuming=key) as run:
        ledger = TrialStore(workspace.storage / "sweeps" / folder.name if workspace.storage else folder)
        if not ledger.trials:  # its folder may have been deleted, to start afresh
            remove_tree(checkpoints / TRIALS)
        workspace.let_travel(checkpoints)
        with SweepRuns(run, subject.metric, subject.params).following(ledger) as runs:
            run_sweep(subject, settings, subject.training, workspace.settings.seed, ledger, checkpoints / TRIALS, runs)
        if (winner := ledger.winner) is None:
            errors = dict.fromkeys(trial.error for trial in ledger.trials.values() if trial.error)
            raise UserError("\n".join(["No trial was trained to its end.", *errors]))
        if isinstance(model := ledger.folder / winner.name, RemotePath):
            with atomic_write(folder / winner.name) as draft:
                model.download(draft)
        with atomic_write(folder / "report") as draft:
            write_sweep_report(draft, settings, ledger, subject.score_name, subject.cost_unit)
        run.attach(folder / "report", "report")
        run.report(0, runs.metrics(winner))
        run.tag("mlflow.note.content", f"The best is {winner.name}: {format_point(winner.point)}")

    statuses = [trial.status for trial in ledger.trials.values()]
    print(*(f"{statuses.count(status)} {status}" for status in ("finished", "stopped", "failed")), sep=", ", end=". ")
    print(
        f"The best is {winner.name}, with {subject.score_name} {winner.latest.score:.4f}: {format_point(winner.point)}"
    )
    if apply:
        write_params(workspace.root / "params.yaml", Swept(Workspace()).changes(winner.point))
        print("It is now in params.yaml. `dvc repro` trains it.")
    print(f"Its model is in {folder / winner.name}. The report: {folder / 'report/index.html'}")
    return folder


if __name__ == "__main__":
    launch(sweep)
