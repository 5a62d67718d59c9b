#!/usr/bin/env python3
"""A keyframe in, a picture of its labels out."""

import hashlib
import tempfile
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from actorlab.components.data.dataset import Dataset
from actorlab.components.errors import UserError
from actorlab.components.platform.versioning import STORE, find_workspace
from actorlab.components.reports.drawing import draw_people
from actorlab.components.video.ingest import StoreSettings, ingest, is_stored
from actorlab.components.video.reader import StoredVideo
from actorlab.flows.launch import launch


def preview(
    folder: Annotated[Path, typer.Argument(metavar="DATASET")],
    video: Annotated[str, typer.Argument(help="Its name in the dataset.")],
    seconds: float,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The PNG file to write.")],
) -> None:
    """Draw the labels of the keyframe shown at a time, at full size and as training sees it."""
    dataset = Dataset.load(folder)
    files = dataset.video_files(folder)
    if video not in files:
        raise UserError(f"{folder} has no video {video}. Nearest: {', '.join(get_close_matches(video, files, 3, 0))}.")
    root = find_workspace(folder)
    with tempfile.TemporaryDirectory() as scratch:
        stored = _store(files[video], root / STORE if root else Path(scratch))
        keyframe = _keyframe_shown(stored, dataset.keyframes.seconds[dataset.keyframes.video == video], seconds)
        picture = next(stored.pictures([keyframe]))
    people = dataset.boxes[(dataset.boxes.video == video) & (dataset.boxes.seconds == keyframe)]
    out.parent.mkdir(parents=True, exist_ok=True)
    draw_people(picture, people).save(out, "PNG")
    print(f"Drew {len(people)} people at {keyframe:g} s in {out}.")


def _store(path: Path, store: Path) -> StoredVideo:
    if not path.is_file():
        raise UserError(f"{path} is missing.")
    with path.open("rb") as file:
        entry = store / StoreSettings().key(hashlib.file_digest(file, "md5").hexdigest())
    if not is_stored(entry):
        ingest(path, entry, StoreSettings())
    return StoredVideo(entry)


def _keyframe_shown(video: StoredVideo, keyframes: np.ndarray, seconds: float) -> float:
    nearest = sorted(keyframes, key=lambda keyframe: abs(keyframe - seconds))
    shown = np.flatnonzero(video.timeline.frame_at(nearest) == video.timeline.frame_at(seconds))
    if not len(shown) or not 0 <= seconds <= video.timeline.duration:
        choices = ", ".join(f"{keyframe:g}" for keyframe in sorted(nearest[:3])) or "none"
        raise UserError(f"No keyframe is shown at {seconds:g} s. Nearest: {choices}.")
    return nearest[shown[0]]


if __name__ == "__main__":
    launch(preview)
