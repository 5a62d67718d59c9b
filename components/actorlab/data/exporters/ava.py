"""A dataset as AVA's CSV files and label map."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.data.classes import class_ids
from actorlab.data.dataset import Dataset
from actorlab.data.tables import BOX, KEYFRAME, escape_formulas, flatten_names, keyframe_indices

# Other tools match ids such as -5KQ66BBWC4 letter for letter, and a spreadsheet can call nothing with one.
YOUTUBE_ID = r"[\w-]+"
NONE = -1

log = logging.getLogger(__name__)


def write(dataset: Dataset, out: Path, name: str, time_offset: float) -> None:
    ids = class_ids(dataset.manifest.classes)
    if ids:
        write_label_map(out / "labels.pbtxt", ids)

    boxes = dataset.boxes
    positions, actions = flatten_names(boxes.actions)
    idle = np.flatnonzero(np.bincount(positions, minlength=len(boxes)) == 0)
    numbers = np.array([*ids.values(), NONE])[actions.set_categories(list(ids)).codes]
    rows = boxes.iloc[np.append(positions, idle)].assign(action=np.append(numbers, [NONE] * len(idle)).astype(int))
    rows = rows.assign(track=rows.track.fillna(NONE).astype(int)).sort_index(kind="stable")
    nobody = dataset.keyframes[keyframe_indices(boxes, dataset.keyframes) < 0]
    with (out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
        for table in (rows[[*KEYFRAME, *BOX, "action", "track"]], nobody[KEYFRAME]):
            times = table.seconds + time_offset
            spelled = times.map({time: format_timestamp(time) for time in times.unique()})
            table = table.assign(video=format_video_names(table.video), seconds=spelled)
            table.to_csv(file, header=False, index=False, lineterminator="\n")

    unlabelled = boxes.actions.isna().sum() + (~dataset.labelled_matrix(boxes)).any(axis=1).sum()
    if len(dataset.ignored) or unlabelled:
        log.warning("%s.csv cannot hold ignore regions, or say that an action was not labelled. Both are lost.", name)


def write_label_map(path: Path, ids: Mapping[str, int]) -> None:
    entries = (f"item {{\n  name: {json.dumps(name, ensure_ascii=False)}\n  id: {n}\n}}\n" for name, n in ids.items())
    path.write_text("".join(entries), encoding="utf-8")


def format_video_names(videos: pd.Series) -> pd.Series:
    return videos.where(videos.str.fullmatch(YOUTUBE_ID), escape_formulas(videos))


def format_timestamp(seconds: float) -> str:
    """Whole seconds as AVA writes them, since most tools read them as integers."""
    seconds = round(float(seconds), 6)
    return f"{int(seconds):04}" if seconds % 1 == 0 else repr(seconds)
