#!/usr/bin/env python3
"""Two models in, a page that sets them side by side out."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.cli.launch import MODEL_HELP, Overrides, TrustCode, launch
from actorlab.core.errors import UserError
from actorlab.core.section import fingerprint
from actorlab.evaluation.comparison import Comparison
from actorlab.pipeline.comparison import Candidate, report_on, score_all
from actorlab.pipeline.loading import bundled
from actorlab.pipeline.stages.evaluate import bootstrap_for
from actorlab.reports.comparison import print_comparison
from actorlab.runtime.mlflow.tracking import tracked
from actorlab.runtime.workspace import Workspace


def compare(
    a: Annotated[str, typer.Argument(help=MODEL_HELP)],
    b: Annotated[str, typer.Argument(help=MODEL_HELP)],
    overrides: Overrides = None,
    trust_code: TrustCode = False,
) -> Path:
    """Score two models on this workspace's validation videos, and show them by class and by slice."""
    workspace = Workspace(overrides)
    folder = workspace.root / "runs" / f"compare-{fingerprint(a, b, overrides)[:10]}"
    with bundled(a, trust_code, overrides) as first, bundled(b, trust_code, overrides) as second:
        candidates = [Candidate(a, first), Candidate(b, second)]
        before, after = score_all(workspace, candidates)
        comparison = Comparison.of(before, after, bootstrap_for(workspace, before.truth))
        if comparison is None:
            raise UserError("These models share no class that is labelled on these videos.")
        tables = report_on(workspace, candidates, comparison, folder)
    with tracked(workspace, "compare") as run:
        run.tag("mlflow.note.content", f"A is {a}, and B is {b}.")
        run.report(0, {f"{workspace.settings.split}/gain": comparison.gain})
        run.attach(folder, "report")
    print_comparison(tables)
    print(f"\nA is {a}, and B is {b}: {folder / 'index.html'}")
    return folder


if __name__ == "__main__":
    launch(compare)
