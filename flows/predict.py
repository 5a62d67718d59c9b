#!/usr/bin/env python3
"""A model and videos in, people and their actions out."""

import os
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

import actorlab
from actorlab.components.atomic import replacing
from actorlab.components.data.dataset import Dataset
from actorlab.components.data.video_files import bare_name
from actorlab.components.errors import UserError, refuse_if_any
from actorlab.components.inference.files import append_csv
from actorlab.components.inference.predictor import COLUMNS
from actorlab.components.video.media import UnreadableVideo
from actorlab.flows.launch import launch


def predict(
    model: Annotated[str, typer.Argument(help="A folder, or a URI such as models:/action@candidate.")],
    videos: Annotated[list[Path], typer.Argument(metavar="VIDEO...", exists=True, dir_okay=False)],
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for predictions.csv.")],
    interval: Annotated[float, typer.Option(help="Seconds between keyframes.")] = 1.0,
    boxes: Annotated[
        Path | None, typer.Option(metavar="DATASET", help="Take the people from this dataset, and detect none.")
    ] = None,
    trust_code: Annotated[bool, typer.Option(help="Run the custom backbone in a model's folder.")] = False,
) -> Path:
    """Write predictions.csv, with a row for each person and action."""
    named = _named(videos)
    given = _labelled_people(boxes, videos) if boxes else {}
    predictor, rows, unreadable = actorlab.load(model, trust_code), 0, []
    path = out / "predictions.csv"
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        print(*COLUMNS, sep=",", file=file)
        for name, video in named.items():
            try:
                predictions = predictor.predict(video, interval, given.get(video))
            except UnreadableVideo as error:
                unreadable.append(error.as_problem())
                continue
            append_csv(predictions.assign(video=name), file)
            rows += len(predictions)
        if len(unreadable) == len(named):
            refuse_if_any(unreadable, "No video could be read, and nothing was written.")
    print(f"Wrote the actions of {rows // len(predictor.classes):,} boxes to {path}.")
    refuse_if_any(unreadable, "Some videos were left out.")
    return path


def _named(videos: list[Path]) -> dict[str, Path]:
    """By their paths from the folder that they share, without extensions unless two would then be alike."""
    paths = {Path(os.path.normpath(video.absolute())): video for video in videos}
    shared = os.path.commonpath([path.parent for path in paths])
    full = {path.relative_to(shared).as_posix(): video for path, video in paths.items()}
    bare = {bare_name(name): video for name, video in full.items()}
    return bare if len(bare) == len(full) else full


def _labelled_people(folder: Path, videos: list[Path]) -> dict[Path, pd.DataFrame]:
    dataset = Dataset.load(folder)
    name_of = {media.path.resolve(): name for name, media in dataset.media(folder).items()}
    if strangers := [str(video) for video in videos if video.resolve() not in name_of]:
        raise UserError(f"--boxes works on the videos inside {folder}, and these are not: {', '.join(strangers)}.")
    return {video: dataset.boxes[dataset.boxes.video == name_of[video.resolve()]] for video in videos}


if __name__ == "__main__":
    launch(predict)
