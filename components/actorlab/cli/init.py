"""The `init` command."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.pipeline.scaffold import create_workspace, recipe_names


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", file_okay=False)],
    recipe: Annotated[str, typer.Option(help=f"One of: {', '.join(recipe_names())}.")] = "default",
) -> None:
    """Make a workspace: a git and DVC repository with a recipe as its params.yaml."""
    create_workspace(folder, recipe)
    print(f"Made the workspace {folder}. Go there, run `actorlab import ... --out data`, and then `actorlab run`.")
    print(_advice(recipe))


def _advice(recipe: str) -> str:
    """Which recipe suits this machine."""
    import torch  # here, so that `--help` does not wait for it

    needs_gpu = recipe not in ("default", "sample") and not recipe.endswith("-cpu")
    if torch.cuda.is_available():
        return f"This machine has a GPU ({torch.cuda.get_device_name()}), and the recipe `{recipe}` will use it."
    if not needs_gpu:
        return f"This machine has no GPU that torch can use, and the recipe `{recipe}` suits it."
    return (
        f"This machine has no GPU that torch can use, and the recipe `{recipe}` would train here for days. Unless you "
        "will train on a cluster, make a workspace with `--recipe default` instead."
    )
