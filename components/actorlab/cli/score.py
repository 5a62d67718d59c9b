"""The `score` command."""

import json
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal

import typer

from actorlab.core.errors import supported_options

Protocol = Literal["ava", "ava-uncapped", "hie", "jhmdb", "video-map", "crowdhuman", "coco"]
SPELLED_OUT = {"mmr": "mmr (log-average miss rate)", "ji": "ji (Jaccard index)"}
# Each protocol whose files have the layout of another.
LAYOUTS = {"ava-uncapped": "ava", "hie": "ava", "jhmdb": "tubes", "video-map": "tubes"}


def score(
    protocol: Annotated[Protocol, typer.Option(help="The benchmark whose rules are used.")],
    truth: Annotated[Path, typer.Option(exists=True, dir_okay=False)],
    pred: Annotated[Path, typer.Option(exists=True, dir_okay=False)],
    labels: Annotated[Path | None, typer.Option(exists=True, help="ava, hie: the classes to score.")] = None,
    exclude: Annotated[Path | None, typer.Option(exists=True, help="ava, hie: keyframes not to score.")] = None,
    split: Annotated[int | None, typer.Option(help="jhmdb, video-map: the split, from 1.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> dict[str, object]:
    """Score a file of predictions against a file of truth. Every figure is between 0 and 1."""
    scorer = import_module(f"actorlab.evaluation.files.{LAYOUTS.get(protocol, protocol)}").score
    figures = scorer(
        protocol, truth, pred, **supported_options(scorer, protocol, labels=labels, exclude=exclude, split=split)
    )
    if as_json:
        print(json.dumps({**figures, "protocol": protocol}))
        return figures
    lines = figures.get("per_class", {}).items()
    lines = [*lines, *((f"map at IoU {key}", value) for key, value in figures.get("map_at", {}).items())]
    lines += [(SPELLED_OUT.get(name, name), value) for name, value in figures.items() if isinstance(value, float)]
    print("\n".join(f"{value:.6f}  {name}" for name, value in lines))
    if absent := figures.get("without_truth"):
        print(f"Left out of the mean, as they have no true box: {'; '.join(absent)}")
    return figures
