"""Exports a dataset as AVA's CSV file and label map."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.data.classes import class_ids
from actorlab.data.dataset import Dataset
from actorlab.data.tables import BOX, KEYFRAME, escape_formulas, flatten_names, keyframe_indices

# Other tools match ids such as -5KQ66BBWC4 exactly, so they are not escaped. No formula can be written with one.
YOUTUBE_ID = r"[\w-]+"
NO_ID = -1

log = logging.getLogger(__name__)


def write(dataset: Dataset, out: Path, name: str, time_offset: float) -> None:
    """Write `name`.csv and labels.pbtxt into `out`, adding `time_offset` seconds to each time."""
    ids = class_ids(dataset.manifest.classes)
    if ids:
        write_label_map(out / "labels.pbtxt", ids)

    boxes = dataset.boxes
    positions, actions = flatten_names(boxes.actions)
    no_action = np.flatnonzero(np.bincount(positions, minlength=len(boxes)) == 0)
    numbers = np.array([*ids.values(), NO_ID])[actions.set_categories(list(ids)).codes]
    rows = boxes.iloc[np.append(positions, no_action)].assign(
        action=np.append(numbers, [NO_ID] * len(no_action)).astype(int)
    )
    rows = rows.assign(track=rows.track.fillna(NO_ID).astype(int)).sort_index(kind="stable")
    empty = dataset.keyframes[keyframe_indices(boxes, dataset.keyframes) < 0]
    with (out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
        for table in (rows[[*KEYFRAME, *BOX, "action", "track"]], empty[KEYFRAME]):
            times = table.seconds + time_offset
            timestamps = times.map({time: format_timestamp(time) for time in times.unique()})
            table = table.assign(video=format_video_names(table.video), seconds=timestamps)
            table.to_csv(file, header=False, index=False, lineterminator="\n")

    unlabelled = boxes.actions.isna().sum() + (~dataset.labelled_matrix(boxes)).any(axis=1).sum()
    if len(dataset.ignored) or unlabelled:
        log.warning(
            "AVA's format has no ignore regions and cannot mark an action as unlabelled, so %s.csv lacks both.", name
        )


def write_label_map(path: Path, ids: Mapping[str, int]) -> None:
    """Write class names and their ids as AVA's protobuf text."""
    entries = (f"item {{\n  name: {json.dumps(name, ensure_ascii=False)}\n  id: {n}\n}}\n" for name, n in ids.items())
    path.write_text("".join(entries), encoding="utf-8")


def format_video_names(videos: pd.Series) -> pd.Series:
    """Escape the video names that a spreadsheet would run as formulas."""
    return videos.where(videos.str.fullmatch(YOUTUBE_ID), escape_formulas(videos))


def format_timestamp(seconds: float) -> str:
    """Format a time for a CSV file. Whole seconds are written as AVA does, since most tools read integers."""
    seconds = round(float(seconds), 6)
    return f"{int(seconds):04}" if seconds % 1 == 0 else repr(seconds)
