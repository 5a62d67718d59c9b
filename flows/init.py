#!/usr/bin/env python3
"""A recipe in, a workspace out."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.components.platform.scaffold import create_workspace, recipe_names
from actorlab.flows.launch import launch


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", file_okay=False)],
    recipe: Annotated[str, typer.Option(help=f"One of: {', '.join(recipe_names())}.")] = "default",
) -> None:
    """Make a workspace: a git and DVC repository with a recipe as its params.yaml."""
    create_workspace(folder, recipe)
    print(f"Made the workspace {folder}. Go there, run `actorlab import ... --out data`, and then `dvc repro`.")


if __name__ == "__main__":
    launch(init)
