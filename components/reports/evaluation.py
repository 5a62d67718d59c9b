"""What `evaluate` leaves behind: figures for scripts, and a page for people."""

import json
from pathlib import Path

from actorlab.components.data.profile import left_out_notes
from actorlab.components.metrics.protocols import Scores
from actorlab.components.reports.pages import write_page


def write_report(folder: Path, scores: Scores, method: dict[str, object], left_out: dict[str, str]) -> None:
    """`method` says how the figures were made: the protocol, the split, the boxes and the model."""
    metrics = scores.as_json() | method | {"left_out": left_out}
    folder.mkdir()
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    write_page(folder, "evaluation.html", scores=scores, cautions=left_out_notes(left_out), **metrics)


def write_unscored_report(folder: Path, protocol: str, model: str) -> None:
    metrics: dict[str, object] = {"map": None, "per_class": {}, "protocol": protocol, "split": "val", "model": model}
    folder.mkdir()
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    write_page(folder, "unscored.html", cautions=[], model=model)
