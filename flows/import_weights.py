#!/usr/bin/env python3
"""A released detection checkpoint in, a model folder out."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.components.action.released import importing
from actorlab.components.data.importers.label_maps import read_label_map
from actorlab.components.errors import UserError
from actorlab.components.weights import fetch
from actorlab.flows.launch import launch


def import_weights(
    source: Annotated[str, typer.Argument(help="A file or URL, from LFB, PyTorchVideo, PySlowFast or AlphAction.")],
    labels: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="The label map of all its outputs.")],
    out: Annotated[Path, typer.Option(help="The folder to make.")],
    bank_model: Annotated[Path | None, typer.Option(help="For LFB's bank model: its baseline, imported first.")] = None,
    aligned: Annotated[bool, typer.Option(help="It was trained with RoIAlign's half-pixel correction.")] = False,
) -> Path:
    """Make a model that `evaluate model=FOLDER`, `predict` and `action.start_from` take, with no training."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is already there. Choose a new folder.")
    classes = [name for _, name in sorted(read_label_map(labels).names.items())]
    backbone = importing.import_weights(fetch(source, Path.cwd()), classes, out, bank_model, aligned).action.backbone
    print(f"Imported {backbone.kind}, {backbone.depth} layers deep, with {len(classes)} classes into {out}.")
    return out


if __name__ == "__main__":
    launch(import_weights)
