"""The entry point. It imports only the command that is asked for, which keeps `--help` instant."""

import logging
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import typer

import actorlab.runtime  # noqa: F401  (switches telemetry off)
from actorlab.core.errors import UserError, redact_secrets
from actorlab.core.garbage import reduce_gc_overhead
from actorlab.pipeline.stages import STAGES

# Each command's line in `--help`. Unless it is a stage, its function has the same name as its module here.
COMMANDS = {
    "demo": "Generate the sample, and run the whole pipeline on it.",
    "init": "Make a workspace.",
    "import": "Convert labels and their videos into a dataset, or add them to one.",
    "import-weights": "Make a model from a released detection checkpoint.",
    "zero-shot": "Make a model from the names of its actions, with no labels.",
    "check": "Describe a dataset, and list everything that is wrong with it.",
    "classes": "List, rename, join or remove a dataset's classes.",
    "preview": "Draw a keyframe's labels on it.",
    "export-labels": "Write a dataset as AVA or COCO labels.",
    "run": "Run the stages that are out of date, in one process.",
    **STAGES,
    "sweep": "Look for the best settings.",
    "compare": "Show two models side by side.",
    "promote": "Make the candidate the champion, if it is better.",
    "predict": "Find people and their actions in videos.",
    "export": "Write a model as ONNX.",
    "score": "Score any tool's predictions by a benchmark's rules.",
    "sync": "Bring dvc.yaml and the launchers up to date.",
    "doctor": "Check Ray, GPUs, storage, MLflow and disk space.",
    "ui": "Open this workspace's runs and models in MLflow.",
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, by default the one on the command line. A user's mistake ends in one message and exit code 2."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name == "--version":
        print(version("actorlab"))
    elif name not in COMMANDS:
        listing = typer.Typer(help="Turn labelled videos into a registered action model.", add_completion=False)
        for command, summary in COMMANDS.items():
            listing.command(command, help=summary)(lambda: None)
        listing([name], prog_name="actorlab")
    else:
        reduce_gc_overhead()
        log = logging.getLogger("actorlab")
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            _run(name, rest)
        except (UserError, PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
            print(f"Error: {redact_secrets(str(error))}", file=sys.stderr)
            sys.exit(2)


def load_command(name: str) -> Callable[..., Any]:
    """Import a command, and return its function."""
    if name in STAGES:
        return import_module("actorlab.cli.stage").stage_command(name)
    function = "import_labels" if name == "import" else name.replace("-", "_")
    return getattr(import_module(f"actorlab.cli.{function}"), function)


def _run(name: str, arguments: Sequence[str]) -> None:
    from actorlab.runtime.layout import find_workspace, is_outdated

    if "--help" not in arguments and (root := find_workspace(Path.cwd())) and is_outdated(root):
        from actorlab.pipeline.scaffold import sync_workspace

        sync_workspace(root)
    function = load_command(name)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
    # `mlflow run` passes settings as `--key value`.
    app.command(context_settings={"ignore_unknown_options": "overrides" in function.__annotations__})(function)
    app(args=list(arguments), prog_name=f"actorlab {name}")
