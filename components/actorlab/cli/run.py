"""The `run` command."""

from typing import Annotated

import typer

from actorlab.pipeline.runner import run_pipeline


def run(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[STAGE] [KEY=VALUE]...", help="The last stage, and overrides of params.yaml."),
    ] = None,
) -> None:
    """Run the stages that are out of date, in one process and one Ray cluster, and record them as `dvc repro` would.

    The results of stages that the overrides reach go under runs/, and are not recorded.
    """
    arguments = list(overrides or ())
    target = arguments.pop(0) if arguments and "=" not in arguments[0] and not arguments[0].startswith("-") else None
    stages = run_pipeline(target, arguments)
    print(f"Brought up to date: {', '.join(stages)}." if stages else "Every stage is up to date.")
