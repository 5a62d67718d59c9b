"""The arguments and options that several commands share."""

from typing import Annotated

import typer

MODEL_HELP = "A folder, or a URI such as models:/action@champion."
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override params.yaml.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the custom backbone in a model's folder.")]
