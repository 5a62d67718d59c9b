"""The `actorlab` command. Only the flow that is asked for is imported, which keeps `--help` instant."""

import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

import typer

from actorlab.cli.launch import launch
from actorlab.core.garbage import reduce_gc_overhead

# The command, the name of its file and function, and what it does.
FLOWS = {
    "demo": ("demo", "Generate the sample and run the whole pipeline on it."),
    "init": ("init", "Make a workspace."),
    "import": ("import_labels", "Convert labels and their videos into a dataset, or add them to one."),
    "import-weights": ("import_weights", "Make a model from a released detection checkpoint."),
    "check": ("check", "Describe a dataset, and list everything that is wrong with it."),
    "classes": ("classes", "List, rename, join or remove a dataset's classes."),
    "preview": ("preview", "Draw a keyframe's labels on it."),
    "export-labels": ("export_labels", "Write a dataset as AVA or COCO labels."),
    "prepare": ("prepare", "Check and split the dataset, and fill the clip store."),
    "train-detector": ("train_detector", "Train the members of the detector ensemble."),
    "propose": ("propose", "Fuse the detectors' boxes, and score them."),
    "bank": ("bank", "Train the first stage, and write the long-term feature bank."),
    "train-action": ("train_action", "Train the action model."),
    "evaluate": ("evaluate", "Compute frame-mAP and write the report."),
    "register": ("register", "Add the model and its detector to the registry."),
    "sweep": ("sweep", "Look for the best settings."),
    "compare": ("compare", "Show two models side by side."),
    "promote": ("promote", "Make the candidate the champion, if it is better."),
    "predict": ("predict", "Find people and their actions in videos."),
    "export": ("export", "Write a model as ONNX."),
    "score": ("score", "Score any tool's predictions by a benchmark's rules."),
    "doctor": ("doctor", "Check Ray, GPUs, storage, MLflow and disk space."),
    "ui": ("ui", "Open this workspace's runs and models in MLflow."),
}


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in FLOWS:
        reduce_gc_overhead()
        flow = FLOWS[command][0]
        package = "cli" if find_spec(f"actorlab.cli.{flow}") else "pipeline.stages"
        launch(getattr(import_module(f"actorlab.{package}.{flow}"), flow), arguments, f"actorlab {command}")
    elif command == "--version":
        print(version("actorlab"))
    else:
        listing = typer.Typer(help="Labelled videos in, a registered action model out.", add_completion=False)
        for name, (_, summary) in FLOWS.items():
            listing.command(name, help=summary)(lambda: None)
        listing([command], prog_name="actorlab")
