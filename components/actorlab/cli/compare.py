"""The `compare` command."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.cli.options import MODEL_HELP, Overrides, TrustCode
from actorlab.core.errors import UserError
from actorlab.core.section import fingerprint
from actorlab.evaluation.comparison import Comparison
from actorlab.pipeline.comparison import Candidate, score_candidates, write_comparison
from actorlab.pipeline.loading import open_bundle
from actorlab.pipeline.scoring import make_bootstrap
from actorlab.pipeline.session import Session
from actorlab.reports.comparison import print_comparison
from actorlab.runtime.mlflow.tracking import tracked


def compare(
    a: Annotated[str, typer.Argument(help=MODEL_HELP)],
    b: Annotated[str, typer.Argument(help=MODEL_HELP)],
    overrides: Overrides = None,
    trust_code: TrustCode = False,
) -> Path:
    """Score two models on this workspace's validation videos, and show them by class and by slice."""
    session = Session(overrides)
    folder = session.root / "runs" / f"compare-{fingerprint(a, b, overrides)[:10]}"
    with open_bundle(a, trust_code, overrides) as first, open_bundle(b, trust_code, overrides) as second:
        candidates = [Candidate(a, first), Candidate(b, second)]
        before, after = score_candidates(session, candidates)
        comparison = Comparison.of(before, after, make_bootstrap(session, before.truth))
        if comparison is None:
            raise UserError("These models share no class that is labelled on these videos.")
        tables = write_comparison(session, candidates, comparison, folder)
    with tracked(session, "compare") as run:
        run.tag("mlflow.note.content", f"A is {a}, and B is {b}.")
        run.report(0, {f"{session.settings.split}/gain": comparison.gain})
        run.attach(folder, "report")
    print_comparison(tables)
    print(f"\nA is {a}, and B is {b}: {folder / 'index.html'}")
    return folder
