"""Two models side by side, on the terminal and as a page."""

import json
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from actorlab.evaluation.comparison import Comparison
from actorlab.evaluation.error_analysis import ErrorAnalysis
from actorlab.evaluation.predictions import Slices
from actorlab.reports.pages import precision_curve, write_page


class ComparisonRow(NamedTuple):
    name: str
    a: float
    b: float
    margin: float | None = None  # of B's gain, for 95%

    @property
    def gain(self) -> float:
        return self.b - self.a

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and abs(self.gain) > self.margin


def comparison_tables(comparison: Comparison) -> dict[str, list[ComparisonRow]]:
    a, b, margins = comparison.first, comparison.second, comparison.margins()
    classes = [
        ComparisonRow(name, a.metrics.per_class[name], b.metrics.per_class[name], margins[name]) for name in margins
    ]
    lost = [ErrorAnalysis(one).losses() for one in (a, b)]
    return {
        "Overall": [ComparisonRow("Frame-mAP", a.metrics.map, b.metrics.map, comparison.margin())],
        "By class": sorted(classes, key=lambda row: -row.gain),
        "By box size": _rows(a.by_size(), b.by_size()),
        "By number of actors": _rows(a.by_crowd(), b.by_crowd()),
        "Lost to": [ComparisonRow(kind.replace("_", " "), lost[0][kind], lost[1][kind]) for kind in lost[0]],
    }


def print_comparison(tables: dict[str, list[ComparisonRow]]) -> None:
    table = Table(Column("", overflow="fold"), *(Column(name, justify="right") for name in ("A", "B", "B - A", "95%")))
    for title, rows in tables.items():
        table.add_row(title, style="bold")
        for row in rows:
            margin = "" if row.margin is None else f"±{row.margin:.3f}"
            table.add_row(f"  {row.name}", f"{row.a:z.3f}", f"{row.b:z.3f}", f"{row.gain:+z.3f}", margin)
    table.box = None
    Console(markup=False, emoji=False, highlight=False).print(table)


def write_comparison_report(
    folder: Path,
    comparison: Comparison,
    tables: dict[str, list[ComparisonRow]],
    facts: dict[str, str],
    cautions: list[str],
) -> None:
    """`facts` name the two models, under A and B, and say how they were scored."""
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
    write_page(folder, "comparison.html", tables=tables, curves=curves, facts=facts, cautions=cautions)


def _rows(first: Slices, second: Slices) -> list[ComparisonRow]:
    return [ComparisonRow(name, first[name]["map"], second[name]["map"]) for name in first]
