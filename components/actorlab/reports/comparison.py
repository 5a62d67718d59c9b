"""The comparison of two models, for the terminal, as an HTML page and as JSON."""

import json
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from actorlab.evaluation.comparison import Comparison
from actorlab.evaluation.error_analysis import ErrorAnalysis
from actorlab.evaluation.predictions import Slices
from actorlab.reports.pages import precision_curve, write_page

# The tables' names are keys of comparison.json. These are shown under a longer heading.
HEADINGS = {"By class": "AP by class", "Lost to": "Frame-mAP lost to each kind of error (lower is better)"}
MARGIN_NOTE = (
    "A difference is significant if it is larger than its 95% margin of error, which comes from a paired bootstrap. "
    "Only frame-mAP and the classes have a margin, and only if they occur in at least two videos or groups."
)


class ComparisonRow(NamedTuple):
    """One metric for the models A and B."""

    name: str
    a: float
    b: float
    margin: float | None = None  # the 95% margin of error of B's gain

    @property
    def gain(self) -> float:
        """B's value minus A's."""
        return self.b - self.a

    @property
    def is_significant(self) -> bool:
        """Whether the 95% interval of the difference excludes 0."""
        return self.margin is not None and abs(self.gain) > self.margin


def comparison_tables(comparison: Comparison) -> dict[str, list[ComparisonRow]]:
    """Return the rows of each table: overall, by class, by slice and by kind of error."""
    a, b, margins = comparison.first, comparison.second, comparison.margins()
    classes = [
        ComparisonRow(name, a.metrics.per_class[name], b.metrics.per_class[name], margins[name]) for name in margins
    ]
    lost = [ErrorAnalysis(one).map_losses() for one in (a, b)]
    return {
        "Overall": [ComparisonRow("Frame-mAP", a.metrics.map, b.metrics.map, comparison.margin())],
        "By class": sorted(classes, key=lambda row: -row.gain),
        "By box size": _rows(a.by_size(), b.by_size()),
        "By number of actors": _rows(a.by_crowd(), b.by_crowd()),
        "Lost to": [ComparisonRow(kind.replace("_", " "), lost[0][kind], lost[1][kind]) for kind in lost[0]],
    }


def print_comparison(tables: dict[str, list[ComparisonRow]]) -> None:
    """Print the tables to the terminal."""
    table = Table(
        Column("", overflow="fold"), *(Column(name, justify="right") for name in ("A", "B", "B - A", "95% margin"))
    )
    for title, rows in tables.items():
        table.add_row(HEADINGS.get(title, title), style="bold")
        for row in rows:
            margin = "" if row.margin is None else f"±{row.margin:.3f}"
            table.add_row(f"  {row.name}", f"{row.a:z.3f}", f"{row.b:z.3f}", f"{row.gain:+z.3f}", margin)
    table.box = None
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    console.print(f"\n{MARGIN_NOTE}")


def write_comparison_report(
    folder: Path,
    comparison: Comparison,
    tables: dict[str, list[ComparisonRow]],
    facts: dict[str, str],
    cautions: list[str],
) -> None:
    """Create `folder` with `index.html` and `comparison.json`.

    `facts` names the two models, under the keys A and B, and says how they were scored.
    """
    figures = {title: [row._asdict() for row in rows] for title, rows in tables.items()}
    curves = {
        row.name: [
            ("A", precision_curve(comparison.first.matches, row.name)),
            ("B", precision_curve(comparison.second.matches, row.name)),
        ]
        for row in tables["By class"]
    }
    folder.mkdir()
    (folder / "comparison.json").write_text(json.dumps(facts | figures, indent=2) + "\n")
    text = {"titles": HEADINGS, "margin_note": MARGIN_NOTE}
    write_page(folder, "comparison.html", **text, tables=tables, curves=curves, facts=facts, cautions=cautions)


def _rows(first: Slices, second: Slices) -> list[ComparisonRow]:
    return [ComparisonRow(name, first[name]["map"], second[name]["map"]) for name in first]
