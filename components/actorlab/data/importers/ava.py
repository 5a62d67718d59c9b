"""AVA's CSV and tables like it: a row for each person and action."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError
from actorlab.data.geometry import FURTHEST_REACH
from actorlab.data.importers.ava_rows import (
    ACTION,
    NO_ACTION,
    SECONDS,
    TRACK,
    VIDEO,
    read_exclusions,
    read_rows,
    used_actions,
)
from actorlab.data.importers.box_columns import ANY_LAYOUT, CORNERS, FRAME, box_columns
from actorlab.data.importers.joining import joined
from actorlab.data.importers.label_maps import number_classes
from actorlab.data.importers.proposals import read_proposals
from actorlab.data.importers.roles import OBJECT, LabelOptions, choose_roles, people_only, report_unused
from actorlab.data.labels import Labels
from actorlab.data.name_lists import gather
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.dialect import header_of
from actorlab.data.reading.header import Column, named_in
from actorlab.data.reading.text_table import problems_at
from actorlab.data.shelf import Shelf
from actorlab.data.tables import BOX, keyframe_numbers

Units = Literal["fractions", "pixels", "percent"]
# Beside a column of actions, one with these titles may say what each box is.
KIND_TITLES = ("category", "type", "kind", "object", "label", "class", "classname")
IF_NOT_CORNERS = (
    "Name the file's columns, as in `--columns video,seconds,x,y,w,h,action,person`. Write cx,cy for a centre, and "
    "x1,y1,x2,y2 if they are corners after all."
)

log = logging.getLogger(__name__)


def read(
    files: LabelFiles,
    shelf: Shelf,
    asked: LabelOptions,
    labels: Path | None = None,
    first_id: int | None = None,
    drop_unlisted: bool = False,
    exclude: Path | None = None,
    proposals: Path | None = None,
    time_offset: float = 0,
    columns: Sequence[str] = (),
    first_frame: int | None = None,
    units: Units | None = None,
) -> Labels:
    rows, problems = _read_tables(files, columns)
    rows, asked = _by_kind(rows, asked, files.source)
    when = "frame" if "frame" in rows else "seconds"
    if when == "frame" and (exclude or proposals or time_offset):
        raise UserError("--exclude, --proposals and --time-offset are for labels in seconds, and these count frames.")
    if when == "seconds" and first_frame is not None:
        raise UserError("--first-frame is for labels that count frames. Name a `frame` column with --columns.")
    if exclude:
        excluded = keyframe_numbers(read_exclusions(exclude), rows) >= 0
        log.info("Excluded %d keyframes.", len(rows[excluded].drop_duplicates(["video", when])))
        rows = rows[~excluded].reset_index(drop=True)

    classes, class_of = number_classes(used_actions(rows), labels or files.only(".pbtxt"), first_id)
    numbers = np.array([class_of.get(name, -1) for name in rows.action.cat.categories], int)[rows.action.cat.codes]
    unknown = (numbers < 0) & ~rows.action.isin(NO_ACTION)
    if drop_unlisted:
        log.warning("Dropped %d labels whose class is not in the label map.", unknown.sum())
    else:
        fix = "use the full label map, or say where the ids start with --first-id. If the map lists only the "
        fix += "classes that you want, import with --drop-unlisted."
        for file, part in rows[unknown].groupby("file", observed=True):
            problems += problems_at(file, part, ["video", when, "action"], "Unknown class", fix)
    rows["track"] = rows.track.where(rows.track.between(0, 2**53))

    if when == "frame":
        shelf.open_by_frame(rows.video.unique())
        first_frame = _first_frame(rows, shelf, files.source) if first_frame is None else first_frame
        rows["frame"] = rows.frame.astype(int) - first_frame
    else:
        rows["seconds"] -= time_offset
        shelf.open_by_time(rows.groupby("video").seconds.max().to_dict())
        problems += _frames_as_seconds(rows, shelf, files.source)
    people = _people(rows[rows.has_box], when, numbers[rows.has_box], list(classes))
    units = units or _units(people, shelf, files.source)
    if units == "percent":
        people[BOX] /= 100

    detections = None
    if proposals:
        detections, faults = read_proposals(proposals)
        detections = detections[detections.has_box].assign(
            seconds=lambda rows: rows.seconds - time_offset, file=str(proposals)
        )
        problems += faults
    found = Labels(
        people,
        keyframes=rows[~rows.has_box],
        classes=classes,
        in_pixels=units == "pixels",
        proposals=detections,
        problems=problems,
        first_frame=first_frame or 0,
        signed_sizes="w" in rows,
        if_not_corners="" if columns or "w" in rows else IF_NOT_CORNERS,
    )
    return joined(people_only(found, asked, files.source))


def _read_tables(files: LabelFiles, titles: Sequence[str]) -> tuple[pd.DataFrame, list[Problem]]:
    tables, problems = {}, []
    has_csv = any(path.suffix.lower() in (".csv", ".tsv") for path in files.relative)
    for path in files.having(".csv", ".tsv") if has_csv else files.having(".csv", ".tsv", ".txt"):
        header = titles or header_of(path, [VIDEO, SECONDS, FRAME, *ANY_LAYOUT, ACTION, TRACK])
        when = FRAME if list(named_in(header, [SECONDS, FRAME])) == [FRAME.name] else SECONDS
        rows, faults = read_rows(path, TRACK, [when, *box_columns(header, CORNERS), *_kind_column(header)], titles)
        tables[path] = rows.assign(file=pd.Categorical([str(path)]).repeat(len(rows)))
        problems += faults
    if len(tables) > 1:
        # AVA's own archive has lists of keyframes to exclude, which look like keyframes with nobody on them.
        lists = {path: rows for path, rows in tables.items() if not rows.has_box.any()}
        advice = "A table without boxes is imported only by itself, as keyframes with nobody."
        report_unused({f"rows of {path.name}": len(rows) for path, rows in lists.items()}, advice)
        tables = {path: rows for path, rows in tables.items() if path not in lists}
    if len({("frame" in rows, "w" in rows) for rows in tables.values()}) != 1:
        raise UserError(f"The tables in {files.source} have no boxes, or differ in their columns. Import each alone.")
    rows = pd.concat(tables.values(), ignore_index=True).astype({"video": str, "action": "category"})
    return rows.round({"seconds": 6}), problems


def _kind_column(header: Sequence[str]) -> list[Column]:
    taken = named_in(header, [ACTION]).values()
    places = named_in(header, [Column(title) for title in KIND_TITLES])
    spare = [title for title, place in places.items() if taken and place not in taken]
    return [Column("kind", (spare[0],), text=True)] if spare else []


def _by_kind(rows: pd.DataFrame, asked: LabelOptions, source: Path) -> tuple[pd.DataFrame, LabelOptions]:
    """Leave out other objects, if a column says what each box is. The options that this uses up are removed."""
    if "kind" not in rows:
        return rows, asked
    kinds = rows.kind.astype(object).fillna("")
    counts = kinds[rows.has_box & (kinds != "")].value_counts(sort=False).to_dict()
    if not any(asked.means_person(name) or name in asked.people or OBJECT.fullmatch(name) for name in counts):
        report_unused({f"values {name} beside the actions": count for name, count in counts.items()})
        return rows, asked
    roles = choose_roles(counts, asked, source, are_actions=False, noun="rows")
    rows = rows.assign(ignore=kinds.isin(roles.regions))
    kept = kinds.isin(["", *roles.people, *roles.regions]) | ~rows.has_box
    return rows[kept].reset_index(drop=True), replace(asked, people=(), ignore=(), rename={})


def _first_frame(rows: pd.DataFrame, shelf: Shelf, source: Path) -> int:
    """Only a frame 0, or a frame past the last one from 0, shows where the numbers start."""
    if (rows.frame == 0).any() or not shelf.footage:
        return 0
    if any(last == shelf.frame_count(video) for video, last in rows.groupby("video").frame.max().items()):
        return 1
    raise UserError(f"The frames in {source} may count from 0 or from 1. Import with --first-frame 0 or 1.")


def _frames_as_seconds(rows: pd.DataFrame, shelf: Shelf, source: Path) -> list[Problem]:
    """Times past the end of a video, if they would all fit as the numbers of its frames."""
    last = rows.groupby("video").seconds.max()
    late = [name for name, footage in shelf.footage.items() if last[name] > footage.duration + 1]
    if not late or (rows.seconds % 1).any() or any(last[name] > shelf.frame_count(name) for name in late):
        return []
    found = f"{late[0]} lasts {shelf.footage[late[0]].duration:g} s, and is labelled up to {last[late[0]]:g}"
    fix = "if they are, name the file's columns, as in `--columns video,frame,x1,y1,x2,y2,action,person`."
    return [Problem(str(source), None, found, "The times may be frame numbers", fix)]


def _units(people: pd.DataFrame, shelf: Shelf, source: Path) -> Units:
    reach = np.abs(people[BOX].to_numpy()).max(axis=1, initial=0)
    if np.count_nonzero(reach > FURTHEST_REACH) <= len(reach) / 2:
        return "fractions"
    # Pixels up to 100 would all lie in one corner of a picture this large.
    if reach.max() <= 105 and any(min(one.width, one.height) >= 200 for one in shelf.footage.values()):
        raise UserError(f"The boxes in {source} may be in pixels or percent. Import with --units pixels or percent.")
    log.info("The boxes are read as pixels.")
    return "pixels"


def _people(rows: pd.DataFrame, when: str, numbers: np.ndarray, classes: list[str]) -> pd.DataFrame:
    """Rows with the same box, by value, are one person."""
    person = rows.groupby(["video", when, *BOX], sort=False).ngroup().to_numpy()
    people = rows[~pd.Series(person).duplicated().to_numpy()].reset_index(drop=True)
    return people.assign(
        actions=gather(person[numbers >= 0], numbers[numbers >= 0], classes, np.zeros(len(people), bool))
    )
