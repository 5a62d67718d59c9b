#!/usr/bin/env python3
"""Another tool's labels in, a dataset out."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from actorlab.components.data.groups import read_groups
from actorlab.components.data.importers.tubes import read_tubes
from actorlab.components.data.importing import require_vacant, save_with_videos
from actorlab.components.platform.versioning import DATA, find_workspace, track_data
from actorlab.flows.launch import launch


def import_labels(
    label_format: Annotated[Literal["tubes"], typer.Argument(metavar="FORMAT", help="tubes")],
    source: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The file of labels.")],
    videos: Annotated[Path, typer.Option(exists=True, file_okay=False, help="Searched, with its subfolders.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="The dataset's folder: `data` in a workspace.")],
    split: Annotated[int, typer.Option(help="Which of the source's splits to keep, from 1.")] = 1,
    groups: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A table of video,group. Splits keep groups whole.")
    ] = None,
) -> None:
    """Convert labels into a dataset, and copy their videos into it."""
    require_vacant(out)
    dataset = read_tubes(source, videos, split)
    if groups:
        group_of = read_groups(groups, dataset.videos.video.tolist())
        dataset = replace(dataset, videos=dataset.videos.assign(group=dataset.videos.video.map(group_of)))
    save_with_videos(dataset, videos, out)

    root = find_workspace(out)
    if root and out.resolve().is_relative_to(root / DATA):
        track_data(root)
    print(f"Imported {dataset.summary()} into {out}. `actorlab check {out}` validates them.")


if __name__ == "__main__":
    launch(import_labels)
