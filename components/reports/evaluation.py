"""What `evaluate` leaves behind: figures for scripts, and a page for people."""

import json
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from actorlab.components.metrics.protocols import Scores


def write_report(folder: Path, scores: Scores, method: dict[str, object]) -> None:
    """`method` says how the figures were made: the protocol, the split, the boxes and the model."""
    metrics = {"map": scores.map, "per_class": scores.per_class, **method}
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    best_first = sorted(scores.per_class, key=lambda name: (not scores.instances[name], -(scores.per_class[name] or 0)))
    page = pages.get_template("evaluation.html").render(scores=scores, classes=best_first, **method)
    folder.mkdir()
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    (folder / "index.html").write_text(page, encoding="utf-8")
