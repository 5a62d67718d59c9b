"""Rendering self-contained HTML pages, and the curves that the macros in charts.html draw."""

from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import ArrayLike

from actorlab.evaluation.predictions import RankedMatches


def write_page(folder: Path, template: str, **values: object) -> None:
    """Render a template to `index.html` in `folder`. Values are escaped, so a user's text is never markup."""
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    (folder / "index.html").write_text(pages.get_template(template).render(**values), encoding="utf-8")


def svg_points(x: ArrayLike, y: ArrayLike) -> str:
    """Return an SVG polyline's points in a square of 100 units, from fractions of its side, with `y` downwards.

    Successive points that round to the same position are given once.
    """
    rounded = (200 * np.column_stack([x, y])).round() / 2
    moved = np.diff(rounded, axis=0, prepend=np.nan).any(axis=1)
    return " ".join(f"{left:g},{top:g}" for left, top in rounded[moved])


def precision_curve(matches: RankedMatches, name: str) -> str:
    """Return a class's precision-recall curve as SVG points. It starts at recall 0 and ends at precision 0."""
    recall, precision = matches.curve(name)
    return svg_points([0, *recall, *recall[-1:]], 1 - np.array([*precision[:1], *precision, 0]))
