"""The `zero-shot` command."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.cli.options import Overrides
from actorlab.config.settings import RECIPES, load_settings
from actorlab.core.errors import UserError
from actorlab.models.action.card import MODEL_CARD_FILE
from actorlab.models.action.zero_shot import build_zero_shot, read_phrases
from actorlab.models.weights import save_model


def zero_shot(
    out: Annotated[Path, typer.Option(help="The folder to make.")],
    actions: Annotated[str | None, typer.Option(help='The classes, such as "falling,running,standing".')] = None,
    phrases: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A YAML file with each class's phrases.")
    ] = None,
    params: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A params.yaml to use in place of the default recipe."),
    ] = None,
    overrides: Overrides = None,
) -> Path:
    """Make a model from the names of its actions, with no labels and no training.

    Each name or phrase should complete the words "a person ...".
    """
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is already there. Choose a new folder.")
    settings = load_settings(params or RECIPES / "default.yaml", overrides or ())
    named = {name: () for part in (actions or "").split(",") if (name := part.strip())}
    if not (described := {**named, **settings.action.phrases, **(read_phrases(phrases) if phrases else {})}):
        raise UserError('Name the classes, with --actions "falling,running" or with --phrases FILE.')
    card, network = build_zero_shot(described, settings.clip, settings.action, Path.cwd())
    save_model(network, card, MODEL_CARD_FILE, out)
    print(f"Made a model of {', '.join(card.classes)} in {out}.")
    return out
