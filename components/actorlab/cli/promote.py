#!/usr/bin/env python3
"""The candidate in; a new champion, or the reasons against it, out."""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from typing import Annotated

import typer

from actorlab.cli.launch import Overrides, launch
from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import EXIT_REJECTED, UserError
from actorlab.core.paths import share_with_nodes
from actorlab.evaluation.comparison import Comparison
from actorlab.evaluation.gate import GateCheck, challenger_checks, first_model_checks, latency_check
from actorlab.inference.latency import measure_latency_ms
from actorlab.pipeline.comparison import Candidate, report_on, score_all
from actorlab.pipeline.stages.evaluate import bootstrap_for
from actorlab.pipeline.stages.prepare import prepared_data
from actorlab.runtime.layout import locked
from actorlab.runtime.locating import located
from actorlab.runtime.mlflow.champions import CHAMPION, ChampionHistory
from actorlab.runtime.mlflow.store import connected
from actorlab.runtime.mlflow.tracking import TrackedRun, tracked
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.workspace import Workspace

Outcome = dict[str, object]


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
    workspace = Workspace([*(overrides or ()), "split=val"])
    with (
        connected(workspace.root) as client,
        locked(workspace.root, "promote"),
        redirect_stdout(sys.stderr if as_json else sys.stdout),
    ):
        succession = ChampionHistory(client, workspace.settings.name)
        if rollback:
            outcome = _roll_back(succession)
        else:
            outcome = _decide(workspace, succession, str(version or succession.candidate()), force)
        print(
            f"models:/{succession.name}@{CHAMPION} is version {outcome['champion']}."
            if outcome["champion"]
            else "There is no champion."
        )
    if as_json:
        print(json.dumps(outcome, indent=2))
    if outcome["decision"] == "rejected":
        raise typer.Exit(EXIT_REJECTED)


def _roll_back(succession: ChampionHistory) -> Outcome:
    was, now = succession.roll_back()
    print(f"Rolled back version {was}." if was else "The champion had been deleted.")
    return {"decision": "rolled back", "version": was, "champion": now}


def _decide(workspace: Workspace, succession: ChampionHistory, version: str, force: bool) -> Outcome:
    holder = succession.champion()
    if version == holder:
        print(f"Version {version} is the champion already.")
        return {"decision": "unchanged", "version": version, "champion": holder}
    if holder is None and not force:
        succession.require_no_earlier_champion()
    with tracked(workspace, "promote") as run, ExitStack() as downloads:
        names = [f"models:/{succession.name}/{one}" for one in (holder, version) if one and not force]
        checks = _checks(workspace, [Candidate(name, downloads.enter_context(located(name))) for name in names], run)
        decision = "forced" if force else "promoted" if all(check.passed for check in checks) else "rejected"
        evidence: Outcome = {
            "against": holder,
            "checks": [check._asdict() for check in checks],
            "data": workspace.data_version.hash,
            "run": run.id,
        }
        succession.require_champion(holder)
        succession.record(version, decision, evidence)
        if decision != "rejected":
            succession.set_champion(version)
        run.tag("mlflow.note.content", "\n\n".join([f"Version {version}: {decision}.", *(one.words for one in checks)]))
    print(f"Version {version} is {decision}" + (f", against version {holder}." if holder else ", as the first."))
    for check in checks:
        print(f"  {'Passed' if check.passed else 'FAILED'}: {check.words}")
    return {"decision": decision, "version": version, "champion": succession.champion(), **evidence}


def _checks(workspace: Workspace, candidates: list[Candidate], run: TrackedRun) -> list[GateCheck]:
    """The candidate comes last."""
    if not candidates:
        return []
    settings, answers, candidate = workspace.settings.promote, score_all(workspace, candidates), candidates[-1]
    run.report(0, {"val/map": answers[-1].metrics.map})
    if len(candidates) == 1:
        checks = first_model_checks(answers[0], settings)
    else:
        champion, (before, after) = candidates[0], answers
        comparison = Comparison.of(before, after, bootstrap_for(workspace, before.truth))
        checks = challenger_checks(after, before, comparison, settings)
        if champion.has_detector and not candidate.has_detector:
            checks.append(
                GateCheck("detector", False, None, 1, "The champion carries a detector, and this version has none.")
            )
        if comparison:
            with scratch_folder() as scratch:
                report_on(workspace, candidates, comparison, scratch / "report")
                run.attach(scratch / "report", "report")
    if settings.max_latency_ms:
        keyframes, entries = answers[-1].truth.keyframes, prepared_data(workspace).entries
        model = share_with_nodes(candidate.folder, workspace.kept / "timed")
        milliseconds = measure_latency_ms(model, keyframes, entries, map_on_cluster)
        checks.append(latency_check(milliseconds, settings.max_latency_ms))
    return checks


if __name__ == "__main__":
    launch(promote)
