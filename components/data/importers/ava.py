"""AVA's CSV: a row for each person and action, in seconds and fractions."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.components.data.importers.ava_rows import (
    NO_ACTION,
    TRACK,
    read_exclusions,
    read_rows,
    used_actions,
)
from actorlab.components.data.importers.label_maps import read_label_map
from actorlab.components.data.importers.proposals import read_proposals
from actorlab.components.data.labels import Labels
from actorlab.components.data.name_lists import gather
from actorlab.components.data.reading.text_table import problems_at
from actorlab.components.data.shelf import Shelf
from actorlab.components.data.tables import BOX, KEYFRAME, keyframe_numbers
from actorlab.components.errors import UserError

log = logging.getLogger(__name__)


def read(
    source: Path,
    shelf: Shelf,
    labels: Path | None = None,
    first_id: int | None = None,
    drop_unlisted: bool = False,
    exclude: Path | None = None,
    proposals: Path | None = None,
    time_offset: float = 0,
) -> Labels:
    rows, problems = read_rows(source, TRACK)
    rows = rows.assign(video=rows.video.astype(str), seconds=rows.seconds.round(6))
    if exclude:
        excluded = keyframe_numbers(read_exclusions(exclude), rows) >= 0
        log.info("Excluded %d keyframes.", len(rows[excluded].drop_duplicates(KEYFRAME)))
        rows = rows[~excluded].reset_index(drop=True)
    rows["seconds"] -= time_offset

    classes, class_of = _classes(used_actions(rows), labels, first_id)
    numbers = np.array([class_of.get(name, -1) for name in rows.action.cat.categories], int)[rows.action.cat.codes]
    unknown = (numbers < 0) & ~rows.action.isin(NO_ACTION)
    if drop_unlisted:
        log.warning("Dropped %d labels whose class is not in the label map.", unknown.sum())
    else:
        fix = "use the full label map, say where the ids start with --first-id, or import with --drop-unlisted."
        problems += problems_at(source, rows[unknown], [*KEYFRAME, "action"], "Unknown class", fix)
    rows["track"] = rows.track.where(rows.track.between(0, 2**53))

    shelf.open_by_time(rows.groupby("video").seconds.max().to_dict())
    detections = None
    if proposals:
        detections, faults = read_proposals(proposals)
        detections = detections[detections.has_box].assign(
            seconds=lambda rows: rows.seconds - time_offset, file=str(proposals)
        )
        problems += faults
    return Labels(
        _people(rows[rows.has_box], numbers[rows.has_box], list(classes)),
        keyframes=rows[~rows.has_box],
        classes=classes,
        in_pixels=False,
        proposals=detections,
        problems=problems,
    )


def _classes(used: list[str], path: Path | None, first_id: int | None) -> tuple[dict[str, int | None], dict[str, int]]:
    """The classes with their ids, and the position among them of each spelling in the action column."""
    by_id = all(name.isdecimal() for name in used)
    if path is None:
        if first_id is not None:
            raise UserError("--first-id says how ids meet a label map, so it needs --labels.")
        if by_id:
            log.warning("Without --labels, the classes are named by their ids.")
        return {name: int(name) if by_id else None for name in used}, {name: n for n, name in enumerate(used)}
    label_map = read_label_map(path)
    position = {name: number for number, name in enumerate(label_map.names.values())}
    classes: dict[str, int | None] = {name: number for number, name in label_map.names.items()}
    if not by_id:
        return classes, {str(number): position[name] for number, name in label_map.names.items()} | position
    names = label_map.name_ids(set(map(int, used)), first_id)
    return classes, {str(number): position[name] for number, name in names.items()}


def _people(rows: pd.DataFrame, numbers: np.ndarray, classes: list[str]) -> pd.DataFrame:
    """Rows with the same box, by value, are one person."""
    person = rows.groupby([*KEYFRAME, *BOX], sort=False).ngroup().to_numpy()
    people = rows[~pd.Series(person).duplicated().to_numpy()].reset_index(drop=True)
    return people.assign(
        actions=gather(person[numbers >= 0], numbers[numbers >= 0], classes, np.zeros(len(people), bool))
    )
