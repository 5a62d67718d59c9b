"""What the options of `import` do to a dataset that has just been read."""

import logging
from dataclasses import replace

import numpy as np

from actorlab.core.errors import UserError
from actorlab.data.dataset import Dataset
from actorlab.data.geometry import is_sound
from actorlab.data.tables import BOX_TABLES

log = logging.getLogger(__name__)


def with_columns(dataset: Dataset, **columns: object) -> Dataset:
    return replace(dataset, videos=dataset.videos.assign(**columns))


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
