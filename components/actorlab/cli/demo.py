"""The `demo` command."""

import json
import shutil
from contextlib import chdir, suppress
from pathlib import Path
from typing import Annotated

import typer

from actorlab.cli.predict import predict
from actorlab.cli.promote import promote
from actorlab.cli.sweep import sweep
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.data.dataset import Dataset
from actorlab.data.sample import generate_sample
from actorlab.pipeline.runner import run_pipeline
from actorlab.pipeline.scaffold import create_workspace
from actorlab.runtime.dvc.data import DataVersion, track_data, tracked_hash
from actorlab.runtime.layout import DATA, find_workspace
from actorlab.runtime.ray.cluster import keep_cluster

BRIEFLY = "train.steps=300", "train.warmup_steps=15", "sweep.first_look=0.5"
CHAMPION, VIDEO, PREDICTED = "models:/action@champion", f"{DATA}/videos/test-00.mkv", "runs/predicted"


def demo(folder: Annotated[Path, typer.Argument(metavar="[DIR]", file_okay=False)] = Path("actorlab-demo")) -> None:
    """Generate the sample in a workspace, made if need be. Then train on it, sweep, promote and predict."""
    root = folder.resolve()
    if find_workspace(root) != root:
        create_workspace(root, "sample")
    _place_sample(root)
    with chdir(root), keep_cluster():
        run_pipeline()
        sweep(list(BRIEFLY))
        with suppress(typer.Exit):  # the champion of an earlier demo may stay
            promote()
        predict(CHAMPION, [VIDEO], PREDICTED, interval=0.5, render=True)

    metrics = json.loads((root / "reports/val/metrics.json").read_text())
    score = f"Frame-mAP {metrics['map']:.3f}"
    print(f"\n{score} on {metrics['videos']} held-out videos, with boxes from {metrics['boxes']}.")
    print(f"  Model:   {root / 'models/action'}, registered as models:/action@candidate")
    print(f"  Report:  {root / 'reports/val/index.html'}")
    print(f"  People:  {root / 'reports/detector/index.html'}")
    print(f"  Video:   {root / PREDICTED / 'rendered/test-00.mp4'}")
    print(f"  UI:      run `actorlab ui` in {root}")
    print(f"  Predict: actorlab predict {CHAMPION} {VIDEO} --out {PREDICTED} --interval 0.5 --render")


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
