"""HTML pages that need no network, in which users' text stays text."""

from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import ArrayLike

from actorlab.evaluation.predictions import RankedMatches


def write_page(folder: Path, template: str, **values: object) -> None:
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    (folder / "index.html").write_text(pages.get_template(template).render(**values), encoding="utf-8")


# JOINED: Curves as the points of an SVG line, for the macros in charts.html.


def svg_points(across: ArrayLike, down: ArrayLike) -> str:
    """From shares of a square's side to its 100 units. Points that would fall together are given once."""
    places = (200 * np.column_stack([across, down])).round() / 2
    moved = np.diff(places, axis=0, prepend=np.nan).any(axis=1)
    return " ".join(f"{x:g},{y:g}" for x, y in places[moved])


def precision_curve(outcomes: RankedMatches, name: str) -> str:
    """It starts at a recall of 0, and drops to the floor at the most that is reached."""
    recall, precision = outcomes.curve(name)
    return svg_points([0, *recall, *recall[-1:]], 1 - np.array([*precision[:1], *precision, 0]))
