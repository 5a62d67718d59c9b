"""Turns a flow's function into a command, the same one however it is reached."""

import logging
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import actorlab.runtime  # noqa: F401  (switches telemetry off)
from actorlab.core.errors import UserError, redact_secrets

Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override params.yaml.")
]
MODEL_HELP = "A folder, or a URI such as models:/action@champion."
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the custom backbone in a model's folder.")]


def launch(flow: Callable[..., Any], arguments: Sequence[str] | None = None, name: str | None = None) -> None:
    log = logging.getLogger("actorlab")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
    # `mlflow run` passes settings as `--key value`.
    app.command(context_settings={"ignore_unknown_options": "overrides" in flow.__annotations__})(flow)
    try:
        app(args=arguments, prog_name=name)
    except (UserError, PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        print(f"Error: {redact_secrets(str(error))}", file=sys.stderr)
        sys.exit(2)
