"""Imports AVA's CSV format and tables like it, which have a row for each person and action.

This module also reads the other files in AVA's layout: predictions, proposals and lists of keyframes to exclude.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.geometry import MAX_COORDINATE
from actorlab.data.importing.joining import join_exports
from actorlab.data.importing.labels import ParsedLabels
from actorlab.data.importing.roles import OBJECT, LabelOptions, choose_roles, keep_people, report_unused
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.columns import ANY_LAYOUT, CORNERS, FRAME, Column, box_columns, match_columns, with_corners
from actorlab.data.reading.documents import load_pickle, parse_objects
from actorlab.data.reading.label_maps import resolve_classes
from actorlab.data.reading.text_table import (
    EmptyTableError,
    map_categories,
    normalize_class_ids,
    problems_at,
    read_header,
    read_table,
)
from actorlab.data.tables import BOX, KEYFRAME, gather_names, keyframe_indices

Units = Literal["fractions", "pixels", "percent"]
# Beside a column of actions, one with these titles may say what each box is.
KIND_TITLES = ("category", "type", "kind", "object", "label", "class", "classname")
NOT_CORNERS_ADVICE = (
    "Name the file's columns, as in `--columns video,seconds,x,y,w,h,action,person`. Write cx,cy for a centre, and "
    "x1,y1,x2,y2 if they are corners after all."
)

VIDEO = Column("video", ("videoid", "videoname", "movie", "clip", "clipid", "file", "filename", "name"), text=True)
SECONDS = Column("seconds", ("timestamp", "time", "middleframetimestamp", "timesec", "times", "second", "sec", "t"))
ACTION = Column(
    "action",
    ("actionid", "actionlabel", "actionname", "activity", "label", "labelid", "class", "classid", "classname"),
    text=True,
    optional=True,
)
TRACK = Column(
    "track", ("personid", "person", "trackid", "entityid", "tube", "tubeid"), optional=True, dispensable=True
)
SCORE = Column("score", ("confidence", "conf", "probability", "prob"), optional=True)
NO_ACTION = ("", "-1")
NOT_A_CLASS = re.compile(r"nan|[-+]?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)

log = logging.getLogger(__name__)


def read(
    files: LabelFiles,
    video_index: VideoIndex,
    options: LabelOptions,
    labels: Path | None = None,
    first_id: int | None = None,
    drop_unlisted: bool = False,
    exclude: Path | None = None,
    proposals: Path | None = None,
    time_offset: float = 0,
    columns: Sequence[str] = (),
    first_frame: int | None = None,
    units: Units | None = None,
) -> ParsedLabels:
    """Read tables of labels, in seconds or by frame, with any label map, exclusions and proposals."""
    rows, problems = _read_tables(files, columns)
    rows, options = _filter_by_kind(rows, options, files.source)
    time_column = "frame" if "frame" in rows else "seconds"
    if time_column == "frame" and (exclude or proposals or time_offset):
        raise UserError("--exclude, --proposals and --time-offset are for labels in seconds, and these count frames.")
    if time_column == "seconds" and first_frame is not None:
        raise UserError("--first-frame is for labels that count frames. Name a `frame` column with --columns.")
    if exclude:
        excluded = keyframe_indices(read_exclusions(exclude), rows) >= 0
        log.info("Excluded %d keyframes.", len(rows[excluded].drop_duplicates(["video", time_column])))
        rows = rows[~excluded].reset_index(drop=True)

    classes, class_of = resolve_classes(used_actions(rows), labels or files.single_file(".pbtxt"), first_id)
    numbers = np.array([class_of.get(name, -1) for name in rows.action.cat.categories], int)[rows.action.cat.codes]
    unknown = (numbers < 0) & ~rows.action.isin(NO_ACTION)
    if drop_unlisted:
        log.warning("Dropped %d labels whose class is not in the label map.", unknown.sum())
    else:
        fix = "use the full label map, or say where the ids start with --first-id. If the map lists only the "
        fix += "classes that you want, import with --drop-unlisted."
        for file, part in rows[unknown].groupby("file", observed=True):
            problems += problems_at(file, part, ["video", time_column, "action"], "Unknown class", fix)
    rows["track"] = rows.track.where(rows.track.between(0, 2**53))

    if time_column == "frame":
        video_index.open_by_frame(rows.video.unique())
        first_frame = _infer_first_frame(rows, video_index, files.source) if first_frame is None else first_frame
        rows["frame"] = rows.frame.astype(int) - first_frame
    else:
        rows["seconds"] -= time_offset
        video_index.open_by_time(rows.groupby("video").seconds.max().to_dict())
        problems += _frame_number_problems(rows, video_index, files.source)
    people = _group_people(rows[rows.has_box], time_column, numbers[rows.has_box], list(classes))
    units = units or _infer_units(people, video_index, files.source)
    if units == "percent":
        people[BOX] /= 100

    detections = None
    if proposals:
        detections, row_problems = read_proposals(proposals)
        detections = detections[detections.has_box].assign(
            seconds=lambda rows: rows.seconds - time_offset, file=str(proposals)
        )
        problems += row_problems
    parsed = ParsedLabels(
        people,
        keyframes=rows[~rows.has_box],
        classes=classes,
        in_pixels=units == "pixels",
        proposals=detections,
        problems=problems,
        first_frame=first_frame or 0,
        signed_sizes="w" in rows,
        not_corners_advice="" if columns or "w" in rows else NOT_CORNERS_ADVICE,
    )
    return join_exports(keep_people(parsed, options, files.source))


def read_ava_rows(
    path: Path, last_column: Column, columns: Sequence[Column] = (SECONDS, *CORNERS), titles: Sequence[str] = ()
) -> tuple[pd.DataFrame, list[Problem]]:
    """Read rows of a video, a time, a box, an action and `last_column`, which is TRACK or SCORE.

    Return the valid rows and the problems of the others. `columns` are those of the time and the box. `has_box` is
    false for a row that only names a keyframe.
    """
    rows, problems = read_table(path, [VIDEO, *columns, ACTION, last_column], titles)
    rows, time_column = with_corners(rows), columns[0].name
    rows["video"], rows["action"] = normalize_video_names(rows.video), normalize_class_ids(rows.action)
    finite = np.zeros(len(rows), np.int8)
    for corner in BOX:
        finite += np.isfinite(rows[corner].to_numpy())
    rows["has_box"] = (finite > 0) | (rows.action != "")

    checks = [
        (
            (rows.has_box & (finite < 4)) | ~np.isfinite(rows[time_column]) | (rows.video == ""),
            ["video", time_column, *BOX],
            "A value is missing or infinite",
            "give a video and a time, and then either nothing or all of x1, y1, x2 and y2.",
        ),
        (
            rows.action.isin([name for name in rows.action.cat.categories if NOT_A_CLASS.fullmatch(name)]),
            ["action"],
            "An action is neither an id nor a name",
            "put it in the seventh column, blank if there is none, and a score in the eighth.",
        ),
    ]
    if lists := _cells_with_several_actions(list(rows.action.cat.categories)):
        fix = "write a row for each action, with the same box."
        checks.append((rows.action.isin(lists), ["action"], "A cell holds several actions", fix))
    if time_column == "frame":
        fix = "if these are seconds, title the column `seconds`."
        checks.append(
            ((rows.frame % 1 > 0) | (rows.frame.abs() >= 2**31), ["frame"], "A frame number is not an integer", fix)
        )
    if last_column is TRACK:
        fix = "if these are scores, the file holds detections: give it as --proposals, or as --pred."
        checks.append(((rows.track % 1 > 0) | np.isinf(rows.track), ["track"], "A person id is not an integer", fix))
    bad = np.logical_or.reduce([mask for mask, *_ in checks])
    if not bad.any():
        return rows, problems
    problems += [
        problem for mask, shown, cause, fix in checks for problem in problems_at(path, rows[mask], shown, cause, fix)
    ]
    return rows[~bad].reset_index(drop=True), problems


def read_proposals(path: Path) -> tuple[pd.DataFrame, list[Problem]]:
    """Read another detector's boxes: FAIR's CSV, which repeats a box for each label, or MMAction2's pickle.

    `has_box` is false for a row that only says that the detector found nobody on a keyframe.
    """
    if path.suffix.lower() in (".pkl", ".pickle"):
        return _read_proposal_pickle(path), []
    rows, problems = read_ava_rows(path, SCORE)
    rows = rows.drop_duplicates([*KEYFRAME, *BOX])
    return rows if rows.score.notna().any() else rows.assign(score=1.0), problems


def read_exclusions(path: Path) -> pd.DataFrame:
    """Read a table of `video,seconds`. It may be empty, as AVA's own file for the test split is."""
    nothing = pd.DataFrame({"video": pd.Series(dtype=str), "seconds": pd.Series(dtype=float)})
    if not path.stat().st_size:
        return nothing
    try:
        rows, problems = read_table(path, [VIDEO, SECONDS])
    except EmptyTableError:
        if len(path.read_bytes().strip().splitlines()) > 1:
            raise
        return nothing
    broken = rows[~np.isfinite(rows.seconds) | (rows.video == "")]
    problems += problems_at(path, broken, KEYFRAME, "A value is missing", "write rows of video,seconds.")
    raise_if_problems(problems, f"{path} cannot be read.")
    return pd.DataFrame({"video": normalize_video_names(rows.video), "seconds": rows.seconds.round(6)}).astype(
        {"video": str}
    )


def used_actions(rows: pd.DataFrame) -> list[str]:
    """Return the actions that occur in the rows, with ids sorted by value and names alphabetically."""
    counts = np.bincount(rows.action.cat.codes, minlength=len(rows.action.cat.categories))
    names = [name for name in rows.action.cat.categories[counts > 0] if name not in NO_ACTION]
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else 0, name))


def normalize_video_names(videos: pd.Series) -> pd.Categorical:
    """Apply `canonical_name` to a categorical column."""
    return map_categories(videos, [name and canonical_name(name) for name in videos.cat.categories])


def _read_tables(files: LabelFiles, titles: Sequence[str]) -> tuple[pd.DataFrame, list[Problem]]:
    tables, problems = {}, []
    has_csv = any(path.suffix.lower() in (".csv", ".tsv") for path in files.relative)
    for path in files.find(".csv", ".tsv") if has_csv else files.find(".csv", ".tsv", ".txt"):
        header = titles or read_header(path, [VIDEO, SECONDS, FRAME, *ANY_LAYOUT, ACTION, TRACK])
        time_column = FRAME if list(match_columns(header, [SECONDS, FRAME])) == [FRAME.name] else SECONDS
        rows, row_problems = read_ava_rows(
            path, TRACK, [time_column, *box_columns(header, CORNERS), *_kind_column(header)], titles
        )
        tables[path] = rows.assign(file=pd.Categorical([str(path)]).repeat(len(rows)))
        problems += row_problems
    if len(tables) > 1:
        # AVA's own archive has lists of keyframes to exclude, which look like keyframes with nobody on them.
        lists = {path: rows for path, rows in tables.items() if not rows.has_box.any()}
        advice = "A table without boxes is imported only by itself, as keyframes without people."
        report_unused({f"rows of {path.name}": len(rows) for path, rows in lists.items()}, advice)
        tables = {path: rows for path, rows in tables.items() if path not in lists}
    if len({("frame" in rows, "w" in rows) for rows in tables.values()}) != 1:
        raise UserError(f"The tables in {files.source} have no boxes, or differ in their columns. Import each alone.")
    rows = pd.concat(tables.values(), ignore_index=True).astype({"video": str, "action": "category"})
    return rows.round({"seconds": 6}), problems


def _kind_column(header: Sequence[str]) -> list[Column]:
    taken = match_columns(header, [ACTION]).values()
    places = match_columns(header, [Column(title) for title in KIND_TITLES])
    unused = [title for title, place in places.items() if taken and place not in taken]
    return [Column("kind", (unused[0],), text=True)] if unused else []


def _filter_by_kind(rows: pd.DataFrame, options: LabelOptions, source: Path) -> tuple[pd.DataFrame, LabelOptions]:
    """Leave out other objects, if a column says what each box is. Also return the options that this has not used."""
    if "kind" not in rows:
        return rows, options
    kinds = rows.kind.astype(object).fillna("")
    counts = kinds[rows.has_box & (kinds != "")].value_counts(sort=False).to_dict()
    if not any(options.means_person(name) or name in options.people or OBJECT.fullmatch(name) for name in counts):
        report_unused({f"values {name} in the column beside the actions": count for name, count in counts.items()})
        return rows, options
    roles = choose_roles(counts, options, source, are_actions=False, noun="rows")
    rows = rows.assign(ignore=kinds.isin(roles.regions))
    kept = kinds.isin(["", *roles.people, *roles.regions]) | ~rows.has_box
    return rows[kept].reset_index(drop=True), replace(options, people=(), ignore=(), rename={})


def _infer_first_frame(rows: pd.DataFrame, video_index: VideoIndex, source: Path) -> int:
    """Infer where frame numbers start. Only a frame 0, or a frame number equal to the frame count, shows it."""
    if (rows.frame == 0).any() or not video_index.opened:
        return 0
    if any(last == video_index.frame_count(video) for video, last in rows.groupby("video").frame.max().items()):
        return 1
    raise UserError(f"The frames in {source} may count from 0 or from 1. Import with --first-frame 0 or 1.")


def _frame_number_problems(rows: pd.DataFrame, video_index: VideoIndex, source: Path) -> list[Problem]:
    """Report times past the end of a video, if they would all fit as frame numbers."""
    last = rows.groupby("video").seconds.max()
    late = [name for name, info in video_index.opened.items() if last[name] > info.duration + 1]
    if not late or (rows.seconds % 1).any() or any(last[name] > video_index.frame_count(name) for name in late):
        return []
    found = f"{late[0]} lasts {video_index.opened[late[0]].duration:g} s, and is labelled up to {last[late[0]]:g}"
    fix = "if they are, name the file's columns, as in `--columns video,frame,x1,y1,x2,y2,action,person`."
    return [Problem(str(source), None, found, "The times may be frame numbers", fix)]


def _infer_units(people: pd.DataFrame, video_index: VideoIndex, source: Path) -> Units:
    largest = np.abs(people[BOX].to_numpy()).max(axis=1, initial=0)
    if np.count_nonzero(largest > MAX_COORDINATE) <= len(largest) / 2:
        return "fractions"
    # Pixels up to 100 would all lie in one corner of a picture this large.
    if largest.max() <= 105 and any(min(info.width, info.height) >= 200 for info in video_index.opened.values()):
        raise UserError(f"The boxes in {source} may be in pixels or percent. Import with --units pixels or percent.")
    log.info("The boxes are read as pixels.")
    return "pixels"


def _group_people(rows: pd.DataFrame, time_column: str, numbers: np.ndarray, classes: list[str]) -> pd.DataFrame:
    """Join the rows that have the same box into one person with several actions."""
    person = rows.groupby(["video", time_column, *BOX], sort=False).ngroup().to_numpy()
    people = rows[~pd.Series(person).duplicated().to_numpy()].reset_index(drop=True)
    return people.assign(
        actions=gather_names(person[numbers >= 0], numbers[numbers >= 0], classes, np.zeros(len(people), bool))
    )


def _cells_with_several_actions(names: list[str]) -> list[str]:
    """Return the cells that list ids, or names of which one is also used alone. A class's name may have a comma."""
    parts = {name: re.split(r"\s*[|;,]\s*", re.sub(r"""[][\"']""", "", name)) for name in names}
    return [
        name
        for name, items in parts.items()
        if len(items) > 1
        and not NOT_A_CLASS.fullmatch(name)
        and (all(map(str.isdecimal, items)) or any(item and item in parts for item in items))
    ]


def _read_proposal_pickle(path: Path) -> pd.DataFrame:
    videos, has_box, tables = [], [], [np.empty((0, 6))]
    for key, boxes in parse_objects(load_pickle(path), dict[str, object], path, "a pickle of proposals").items():
        video, _, seconds = key.rpartition(",")
        try:
            given = np.asarray(boxes, float)
            found = given if given.size else np.full((1, 5), np.nan)
            scores = [np.ones(len(found))] if found.shape[-1] == 4 else []
            tables.append(np.column_stack([np.full(len(found), float(seconds)), found, *scores]).reshape(len(found), 6))
        except (TypeError, ValueError, IndexError) as error:
            raise UserError(
                f"{path}: {key!r} should be `video,seconds`, with rows of x1, y1, x2, y2, score."
            ) from error
        videos += [canonical_name(video)] * len(found)
        has_box += [bool(given.size)] * len(found)
    rows = pd.DataFrame(np.concatenate(tables), columns=["seconds", *BOX, "score"])
    return rows.assign(video=videos, has_box=np.array(has_box, bool))
