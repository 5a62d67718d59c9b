"""The `preview` command."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError, raise_if_problems
from actorlab.data.checks import find_schema_problems
from actorlab.data.dataset import Dataset
from actorlab.reports.drawing import draw_people
from actorlab.runtime.layout import store_for
from actorlab.video.store import StoredVideo, StoreSettings, ensure_stored


def preview(
    folder: Annotated[Path, typer.Argument(metavar="DATASET")],
    video: Annotated[str, typer.Argument(help="Its name in the dataset.")],
    seconds: float,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The PNG file to write.")],
) -> None:
    """Draw the labels of the keyframe shown at a time, at full size, through the clip store."""
    dataset = Dataset.load(folder)
    raise_if_problems(find_schema_problems(dataset), f"{folder} has problems.")
    files = dataset.media(folder)
    if video not in files:
        raise UserError(f"{folder} has no video {video}. Nearest: {', '.join(get_close_matches(video, files, 3, 0))}.")
    with scratch_folder() as scratch:
        stored = StoredVideo(ensure_stored(files[video], store_for(folder) or scratch, StoreSettings()))
        keyframe = _keyframe_shown(stored, dataset.keyframes.seconds[dataset.keyframes.video == video], seconds)
        picture = next(stored.rgb_frames([keyframe]))
    shown = dataset.at_keyframes(pd.DataFrame({"video": [video], "seconds": [keyframe]}))
    regions = shown.ignored.assign(actions=[["(ignored)"]] * len(shown.ignored))
    out.parent.mkdir(parents=True, exist_ok=True)
    draw_people(picture, pd.concat([shown.boxes, regions])).save(out, "PNG")
    print(f"Drew {len(shown.boxes)} people at {keyframe:g} s in {out}.")


def _keyframe_shown(video: StoredVideo, keyframes: np.ndarray, seconds: float) -> float:
    nearest = sorted(keyframes, key=lambda keyframe: abs(keyframe - seconds))
    shown = np.flatnonzero(video.timeline.frame_at(nearest) == video.timeline.frame_at(seconds))
    if not len(shown) or not 0 <= seconds <= video.timeline.duration:
        choices = ", ".join(f"{keyframe:g}" for keyframe in sorted(nearest[:3])) or "none"
        raise UserError(f"No keyframe is shown at {seconds:g} s. Nearest: {choices}.")
    if gap := video.timeline.gap_at(nearest[shown[0]]):
        raise UserError(f"The keyframe at {nearest[shown[0]]:g} s has no picture: {gap.span}, {gap.cause.value}.")
    return nearest[shown[0]]
