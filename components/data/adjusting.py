"""What the options of `import` do to a dataset that has just been read."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from actorlab.components.data.dataset import Dataset
from actorlab.components.data.geometry import is_sound
from actorlab.components.data.name_lists import flatten, gather
from actorlab.components.data.tables import BOX_TABLES, KEYFRAME
from actorlab.components.errors import UserError
from actorlab.components.video.timeline import TOLERANCE

log = logging.getLogger(__name__)


def with_columns(dataset: Dataset, **columns: object) -> Dataset:
    return replace(dataset, videos=dataset.videos.assign(**columns))


def parse_renames(pairs: list[str]) -> dict[str, str]:
    names = {old.strip(): new.strip() for old, _, new in (pair.partition("=") for pair in pairs)}
    if not all(names) or not all(names.values()):
        raise UserError('Write each --rename as "OLD=NEW".')
    return names


def renamed(dataset: Dataset, names: Mapping[str, str]) -> Dataset:
    """Two classes that get one name become one class."""
    if unknown := [name for name in names if name not in dataset.classes]:
        raise UserError(f"--rename names {unknown}, but the labels' classes are {dataset.classes}.")
    if not names:
        return dataset
    classes: dict[str, int | None] = {}
    for name, source_id in dataset.manifest.classes.items():
        classes.setdefault(names.get(name, name), source_id)
    new_number = np.array([list(classes).index(names.get(name, name)) for name in dataset.classes])

    def convert(lists: pd.Series) -> pd.Series:
        rows, old = flatten(lists)
        numbers = new_number[old.set_categories(dataset.classes).codes]
        return gather(rows, numbers, list(classes), lists.isna().to_numpy()).set_axis(lists.index)

    return replace(
        with_columns(dataset, labelled=convert(dataset.videos.labelled)),
        manifest=dataset.manifest.model_copy(update={"classes": classes}),
        boxes=dataset.boxes.assign(actions=convert(dataset.boxes.actions)),
    )


def without_bad_boxes(dataset: Dataset) -> Dataset:
    tables = {name: getattr(dataset, name) for name in BOX_TABLES}
    sound = {name: rows[is_sound(rows)] for name, rows in tables.items()}
    dropped = sum(len(tables[name]) - len(sound[name]) for name in tables)
    log.warning("Dropped %d boxes that are empty, inverted or wholly outside the picture.", dropped)
    return replace(dataset, **sound)


def limited(dataset: Dataset, start: float | None, end: float | None) -> Dataset:
    """Only this part of each video."""
    if start is None and end is None:
        return dataset
    inside = dataset.keyframes.seconds.between(start or 0, np.inf if end is None else end)
    if not inside.any():
        raise UserError("No keyframe lies between --start and --end.")
    if not inside.all():
        log.warning("Left out %d keyframes that are not between --start and --end.", (~inside).sum())
    kept = dataset.keyframes[inside]
    return replace(with_columns(dataset, start=start, end=end).at(kept), keyframes=kept)


def sampled(dataset: Dataset, interval: float) -> Dataset:
    """The first keyframe in each `interval` seconds, or every one for 0; in order."""
    keyframes = dataset.keyframes[KEYFRAME]
    if interval:
        keyframes = keyframes.sort_values(KEYFRAME)
        keyframes = keyframes[~keyframes.assign(seconds=(keyframes.seconds + TOLERANCE) // interval).duplicated()]
        log.info("Kept a keyframe every %g s: %d of %d.", interval, len(keyframes), len(dataset.keyframes))
    return dataset.at(keyframes)
