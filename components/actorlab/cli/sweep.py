"""The `sweep` command."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.cli.options import Overrides
from actorlab.core.errors import UserError
from actorlab.pipeline.scaffold import sync_workspace
from actorlab.pipeline.session import Session
from actorlab.pipeline.sweep import Sweep, make_sweep, run_trials
from actorlab.runtime.environment import job_has_working_dir
from actorlab.runtime.params_file import write_params
from actorlab.tuning.settings import format_point


def sweep(
    overrides: Overrides = None,
    apply: Annotated[bool, typer.Option("--apply", help="Write the winner into params.yaml.")] = False,
) -> Path:
    """Try the settings in `sweep.space`, and stop the weak trials early. Run it again to resume it."""
    if apply and job_has_working_dir():
        raise UserError(
            "A job cannot write your params.yaml. When it has ended, run the same sweep with --apply there."
        )
    session = Session([*(overrides or ()), "split=val"])
    search = make_sweep(session)
    store, folder = run_trials(search)
    winner, statuses = store.winner, [trial.status for trial in store.trials.values()]
    assert winner
    print(*(f"{statuses.count(status)} {status}" for status in ("finished", "stopped", "failed")), sep=", ", end=". ")
    score = f"{search.score_name} {winner.latest.score:.4f}"
    print(f"The best is {winner.name}, with {score}: {format_point(winner.point)}")
    if apply:
        write_params(session.root / "params.yaml", Sweep(Session()).changes(winner.point))
        sync_workspace(session.root)
        print("It is now in params.yaml. `actorlab run` or `dvc repro` trains it.")
    print(f"Its model is in {folder / winner.name}. The report: {folder / 'report/index.html'}")
    return folder
