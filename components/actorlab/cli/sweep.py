"""The `sweep` command."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.cli.options import Overrides
from actorlab.core.errors import UserError
from actorlab.pipeline.scaffold import sync_workspace
from actorlab.pipeline.session import Session
from actorlab.pipeline.sweep import Sweep, make_sweep, run_trials
from actorlab.reports.sweep import clips_label
from actorlab.runtime.environment import job_has_working_dir
from actorlab.runtime.params_file import write_params
from actorlab.tuning.learning_curve import CurvePoint, curve_points, sweep_winner
from actorlab.tuning.settings import SearchPoint, format_point, without_draw


def sweep(
    overrides: Overrides = None,
    apply: Annotated[
        bool,
        typer.Option("--apply", help="Write the winner into params.yaml, except its seed and its number of clips."),
    ] = False,
) -> Path:
    """Try the settings in `sweep.space`, and stop the weak trials early. Run it again to resume it."""
    if apply and job_has_working_dir():
        raise UserError(
            "A job cannot write your params.yaml. When it has ended, run the same sweep with --apply there."
        )
    session = Session([*(overrides or ()), "split=val"])
    search = make_sweep(session)
    store, folder = run_trials(search)
    settings = session.settings.sweep
    winner, statuses = sweep_winner(settings, store), [trial.status for trial in store.trials.values()]
    assert winner
    if settings.is_learning_curve:
        print(*(_describe(point, search.score_name) for point in curve_points(store.trials.values())), sep="\n")
    print(*(f"{statuses.count(status)} {status}" for status in ("finished", "stopped", "failed")), sep=", ", end=". ")
    score = f"{search.score_name} {winner.latest.score:.4f}"
    best = "With the most clips, the best" if settings.is_learning_curve else "The best"
    print(f"{best} is {winner.name}, with {score}: {format_point(winner.point)}")
    if apply:
        _apply(session.root, winner.point)
    print(f"Its model is in {folder / winner.name}. The report: {folder / 'report/index.html'}")
    return folder


def _describe(point: CurvePoint, score_name: str) -> str:
    scores, line = point.scores, f" ({point.line})" if point.line else ""
    spread = f", from {min(scores):.4f} to {max(scores):.4f} over {len(scores)} seeds" if len(scores) > 1 else ""
    return f"Clips a class: {clips_label(point.clips):>3}  {score_name} {point.mean:.4f}{spread}{line}"


def _apply(root: Path, point: SearchPoint) -> None:
    """Write the winner's settings, but neither throw labels away nor keep a lucky seed."""
    chosen = without_draw(point)
    if chosen:
        write_params(root / "params.yaml", Sweep(Session()).changes(chosen))
        sync_workspace(root)
        print("It is now in params.yaml. `actorlab run` or `dvc repro` trains it.")
    if skipped := [key for key in point if key not in chosen]:
        print(f"--apply never writes {' or '.join(skipped)}{'' if chosen else ', so params.yaml is unchanged'}.")
