"""The `export-labels` command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from actorlab.core.atomic import atomic_write, scratch_folder
from actorlab.core.errors import UserError, raise_if_problems
from actorlab.data.checks import find_problems, find_schema_problems
from actorlab.data.dataset import Dataset
from actorlab.data.exporters import ava, coco
from actorlab.runtime.layout import store_for
from actorlab.video.media import Media
from actorlab.video.store import StoredVideo, StoreSettings, ensure_stored


def export_labels(
    label_format: Annotated[Literal["ava", "coco"], typer.Argument(metavar="FORMAT", help="ava or coco")],
    folder: Annotated[Path, typer.Argument(metavar="DATASET")],
    out: Annotated[Path, typer.Option(file_okay=False, help="A new or empty folder.")],
    time_offset: Annotated[float, typer.Option(help="ava: seconds to add to every time.")] = 0,
) -> None:
    """Write a file of labels for each split: `train`, `val`, `test`, and `labels` for videos that have none."""
    dataset = Dataset.load(folder)
    raise_if_problems(find_schema_problems(dataset) or find_problems(dataset, {}), f"{folder} has problems.")
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty. Choose a new folder.")
    if time_offset and label_format != "ava":
        raise UserError(f"{label_format} does not take --time-offset.")
    with atomic_write(out.resolve()) as draft, scratch_folder() as scratch:
        draft.mkdir()
        for name, videos in dataset.videos.groupby(dataset.videos.split.fillna("labels")).video:
            if label_format == "ava":
                ava.write(dataset.of_videos(videos), draft, name, time_offset)
            else:
                stored = partial(_stored, store=store_for(folder) or scratch)
                coco.write(dataset.of_videos(videos), draft, name, folder, stored)
    print(f"Exported {dataset.summary()} to {out}.")


def _stored(media: Media, store: Path) -> StoredVideo:
    return StoredVideo(ensure_stored(media, store, StoreSettings()))
