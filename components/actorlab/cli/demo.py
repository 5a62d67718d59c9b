#!/usr/bin/env python3
"""Nothing in, a registered model out."""

import json
import shutil
from pathlib import Path
from typing import Annotated

import typer

from actorlab.cli.launch import launch
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import EXIT_REJECTED, UserError
from actorlab.data.dataset import Dataset
from actorlab.data.sample import generate_sample
from actorlab.pipeline.scaffold import create_workspace
from actorlab.runtime.dvc.data import DataVersion, track_data, tracked_hash
from actorlab.runtime.layout import DATA, find_workspace, run_tool
from actorlab.runtime.stages import EVALUATE, TRAIN_ACTION

BRIEFLY = "train.steps=300", "train.warmup_steps=15", "sweep.first_look=0.5"
PREDICTED = "runs/predicted"


def demo(folder: Annotated[Path, typer.Argument(metavar="[DIR]", file_okay=False)] = Path("actorlab-demo")) -> None:
    """Generate the sample in a workspace, made if need be. Then train on it, sweep, promote and predict."""
    root = folder.resolve()
    if find_workspace(root) != root:
        create_workspace(root, "sample")
    _place_sample(root)
    repeated = (root / "dvc.lock").exists()
    run_tool(root, "dvc", "repro")
    if repeated:  # DVC cannot tell whether the registry still has the model
        run_tool(root, "actorlab", "register", f"model={TRAIN_ACTION.output}")
    run_tool(root, "actorlab", "sweep", *BRIEFLY)
    run_tool(root, "actorlab", "promote", also_fine=[EXIT_REJECTED])  # an earlier demo's champion may stay
    video = f"{DATA}/videos/test-00.mkv"
    prediction = ["predict", "models:/action@champion", video, "--out", PREDICTED, "--interval", "0.5", "--render"]
    run_tool(root, "actorlab", *prediction)

    metrics = json.loads((root / EVALUATE.output / "metrics.json").read_text())
    print(
        f"\nFrame-mAP {metrics['map']:.3f} on {metrics['videos']} held-out videos, with boxes from {metrics['boxes']}."
    )
    print(f"  Model:   {root / TRAIN_ACTION.output}, registered as models:/action@candidate")
    print(f"  Report:  {root / EVALUATE.output / 'index.html'}")
    print(f"  People:  {root / 'reports/detector/index.html'}")
    print(f"  Video:   {root / PREDICTED / 'rendered/test-00.mp4'}")
    print(f"  UI:      run `actorlab ui` in {root}")
    print(f"  Predict: actorlab {' '.join(prediction)}")


def _place_sample(root: Path) -> None:
    """The demo never replaces anyone's data, whether it is here or only tracked."""
    data, tracked = root / DATA, tracked_hash(root)
    if data.exists():
        is_sample = Dataset.load(data).manifest.sources == ("sample",)
    else:
        with atomic_write(data) as draft:
            generate_sample(draft)
        if not (is_sample := tracked in (None, DataVersion.of(root).hash)):
            shutil.rmtree(data)
    if not is_sample:
        raise UserError(f"{root} has data of its own. Give the demo a new folder: `actorlab demo DIR`.")
    track_data(root)


if __name__ == "__main__":
    launch(demo)
