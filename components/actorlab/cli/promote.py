"""The `promote` command."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from actorlab.cli.options import Overrides
from actorlab.core.errors import EXIT_REJECTED, UserError
from actorlab.pipeline.promotion import judge_version, roll_back
from actorlab.pipeline.session import Session
from actorlab.runtime.layout import locked
from actorlab.runtime.mlflow.champions import CHAMPION, ChampionHistory
from actorlab.runtime.mlflow.store import connected


def promote(
    overrides: Overrides = None,
    version: Annotated[int | None, typer.Option(min=1, help="Judge this version, and not the candidate.")] = None,
    rollback: Annotated[bool, typer.Option("--rollback", help="Restore the previous champion.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Skip the checks, and record that they were.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the decision and its evidence as JSON.")] = False,
) -> None:
    """Make the candidate the champion if it beats the present one on the validation videos. Exits with 3 if not."""
    if rollback and (version or force):
        raise UserError("--rollback takes neither --version nor --force.")
    session = Session([*(overrides or ()), "split=val"])
    with (
        connected(session.root) as client,
        locked(session.root, "promote"),
        redirect_stdout(sys.stderr if as_json else sys.stdout),
    ):
        history = ChampionHistory(client, session.settings.name)
        if rollback:
            outcome = roll_back(history)
        else:
            outcome = judge_version(session, history, str(version or history.candidate()), force)
        champion = outcome["champion"]
        print(f"models:/{history.name}@{CHAMPION} is version {champion}." if champion else "There is no champion.")
    if as_json:
        print(json.dumps(outcome, indent=2))
    if outcome["decision"] == "rejected":
        raise typer.Exit(EXIT_REJECTED)
