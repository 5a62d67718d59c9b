"""The report of `sweep`: a heat map and a plot of accuracy against cost, or a learning curve, on an HTML page."""

import base64
import json
import math
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from pydantic import JsonValue

from actorlab.reports.pages import write_page
from actorlab.tuning.learning_curve import CurvePoint, curve_points, sweep_winner
from actorlab.tuning.settings import FULL_PROGRESS, SearchAxis, SearchRange, SweepSettings, format_point
from actorlab.tuning.trial_store import Trial, TrialStore

BANDS = 4  # the number of heat map cells into which a range is divided
NO_AXIS: SearchAxis = [""]
STYLE = {"text.parse_math": False, "font.size": 10, "axes.spines.top": False, "axes.spines.right": False}
BLUE, ORANGE, GREY = "#3b7dd8", "#e8710a", "#777777"
MARKERS = "osD^vP*"  # with ten colours, these tell 70 lines apart


def write_sweep_report(
    folder: Path, settings: SweepSettings, store: TrialStore, score_name: str, cost_unit: str
) -> None:
    """Create `folder` with the report on a sweep that has a winner. GFLOPs are counted for one `cost_unit`."""
    winner, pictures = sweep_winner(settings, store), {}
    assert winner
    ranked = sorted(store.trials.values(), key=lambda trial: (trial is winner, trial.objective), reverse=True)
    scored = [trial for trial in ranked if trial.has_result]
    points = curve_points(scored) if settings.is_learning_curve else []
    folder.mkdir()
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        if points:
            figures = {"learning-curve": learning_curve(points, score_name)}
        else:
            figures = {name: Figure((5.6, 4), 160, layout="constrained") for name in ("heat-map", "cost")}
            _heat_map(figures["heat-map"].subplots(), settings, scored, score_name)
            _cost_plot(figures["cost"].subplots(), scored, score_name, cost_unit)
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.png")
            pictures[name] = base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
    values = {trial.name: [_label(value) for value in trial.point.values()] for trial in ranked}
    facts = {"winner": winner, "best": format_point(winner.point), "score_name": score_name, "settings": settings}
    curve = [(clips_label(point.clips), point) for point in points]
    write_page(folder, "sweep.html", trials=ranked, values=values, pictures=pictures, curve=curve, cautions=[], **facts)


def learning_curve(points: list[CurvePoint], score_name: str) -> Figure:
    """Plot the mean score against the clips of each class, with a bar for the range over the seeds.

    The numbers of clips are evenly spaced, because "all" has no place on a scale.
    """
    counts = sorted({point.clips for point in points})
    lines = {line: list(own) for line, own in groupby(points, lambda point: point.line)}
    figure = Figure((8, 4 + 0.22 * len(lines)), 160, layout="constrained")
    axes = figure.subplots()
    for number, (line, own) in enumerate(lines.items()):
        shift = 0.12 * (number - (len(lines) - 1) / 2) / len(lines)  # so that bars do not hide each other
        across = [counts.index(point.clips) + shift for point in own]
        style: dict[str, Any] = {"color": f"C{number}", "marker": MARKERS[number % len(MARKERS)]}
        axes.plot(across, [point.mean for point in own], label=line, **style)
        lows, highs = ([end(point.scores) for point in own] for end in (min, max))
        axes.vlines(across, lows, highs, color=f"C{number}", linewidth=3, alpha=0.4)
    axes.set_xticks(range(len(counts)), [clips_label(count) for count in counts])
    axes.set(xlabel="Labelled clips a class", ylabel=f"{score_name} on the validation videos", title="Learning curve")
    axes.set_xlim(-0.3, len(counts) - 0.7)
    axes.grid(alpha=0.25)
    if any(lines):
        figure.legend(loc="outside lower center", frameon=False)
    return figure


def clips_label(clips: float) -> str:
    """Return a number of clips as text, which is "all" if there is no limit."""
    return "all" if math.isinf(clips) else f"{clips:,.0f}"


def _heat_map(axes: Axes, settings: SweepSettings, trials: list[Trial], score_name: str) -> None:
    """Plot the score over the first two settings. Where several trials share a cell, it shows the best."""
    (down, rows), (across, columns) = [*settings.space.items(), ("", NO_AXIS)][:2]
    cells = {(_band(rows, one.point[down]), _band(columns, one.point.get(across, ""))): one for one in reversed(trials)}
    scores = np.full((len(_labels(rows)), len(_labels(columns))), np.nan)
    for cell, trial in cells.items():
        scores[cell] = trial.latest.score if trial.status == "finished" else np.nan
    low, high = np.nanmin(scores), np.nanmax(scores)
    low -= max(high - low, 0.02) / 2  # so that the worst is not white, and equals are not far apart
    axes.imshow(scores, "Blues", vmin=low, vmax=high, aspect="auto", origin="lower")
    for (y, x), trial in cells.items():
        words, colour = f"{trial.latest.score:.3f}", "white" if scores[y, x] > (low + high) / 2 else "black"
        if trial.status == "stopped":
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, hatch="//", facecolor="#f4f4f4", edgecolor="#dddddd"))
            words, colour = f"{words}\nstopped at {trial.latest.progress / FULL_PROGRESS:.0%}", "#555555"
        if trial is trials[0]:
            outline = Rectangle(
                (x - 0.5, y - 0.5), 1, 1, fill=False, edgecolor=ORANGE, linewidth=3, zorder=3, clip_on=False
            )
            axes.add_patch(outline)
        axes.text(x, y, words, color=colour, ha="center", va="center", weight="bold" if trial is trials[0] else None)
    axes.set_xticks(range(scores.shape[1]), _labels(columns))
    axes.set_yticks(range(scores.shape[0]), _labels(rows))
    axes.set(xlabel=across, ylabel=down, title=f"{score_name} on the validation videos")


def _cost_plot(axes: Axes, trials: list[Trial], score_name: str, cost_unit: str) -> None:
    kinds: dict[str, tuple[list[Trial], dict[str, Any]]] = {
        "Best trial": (trials[:1], {"color": ORANGE, "marker": "*", "s": 180, "zorder": 3}),
        "Trained to the end": ([one for one in trials[1:] if one.status == "finished"], {"color": BLUE}),
        "Stopped early": ([one for one in trials if one.status == "stopped"], {"color": GREY, "marker": "x"}),
    }
    for label, (chosen, style) in kinds.items():
        if chosen:
            axes.scatter(
                *zip(*((one.latest.gflops, one.latest.score) for one in chosen), strict=True), label=label, **style
            )
    for trial in (one for one in trials if one.status == "finished"):
        axes.annotate(str(trial.number), (trial.latest.gflops, trial.latest.score), (7, -3), textcoords="offset points")
    axes.set(xlabel=f"GFLOPs for {cost_unit}", ylabel=score_name, title="Accuracy against inference cost")
    axes.set_xlim(0, 1.1 * max(one.latest.gflops for one in trials) or 1)
    axes.grid(alpha=0.25)
    axes.legend()


def _edges(axis: SearchRange) -> np.ndarray:
    span = axis.low, axis.high, BANDS + 1
    return np.geomspace(*span) if axis.log else np.linspace(*span)


def _labels(axis: SearchAxis) -> list[str]:
    if isinstance(axis, SearchRange):
        return [f"{low:.3g} to {high:.3g}" for low, high in pairwise(_edges(axis))]
    return [_label(value) for value in axis]


def _band(axis: SearchAxis, value: JsonValue) -> int:
    if isinstance(axis, SearchRange):
        assert isinstance(value, int | float)
        return int(np.searchsorted(_edges(axis)[1:-1], value))
    return axis.index(value)


def _label(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
