"""AVA's CSV and tables like it: a row for each person and action."""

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
from actorlab.data.importing.roles import OBJECT, LabelOptions, choose_roles, people_only, report_unused
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.columns import ANY_LAYOUT, CORNERS, FRAME, Column, box_columns, named_in, with_corners
from actorlab.data.reading.documents import load_pickle, parse_objects
from actorlab.data.reading.label_maps import number_classes
from actorlab.data.reading.text_table import NoRows, header_of, normalize_class_ids, problems_at, read_table, respelled
from actorlab.data.tables import BOX, KEYFRAME, gather_names, keyframe_indices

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
    video_index: VideoIndex,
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
) -> ParsedLabels:
    rows, problems = _read_tables(files, columns)
    rows, asked = _by_kind(rows, asked, files.source)
    when = "frame" if "frame" in rows else "seconds"
    if when == "frame" and (exclude or proposals or time_offset):
        raise UserError("--exclude, --proposals and --time-offset are for labels in seconds, and these count frames.")
    if when == "seconds" and first_frame is not None:
        raise UserError("--first-frame is for labels that count frames. Name a `frame` column with --columns.")
    if exclude:
        excluded = keyframe_indices(read_exclusions(exclude), rows) >= 0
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
        video_index.open_by_frame(rows.video.unique())
        first_frame = _first_frame(rows, video_index, files.source) if first_frame is None else first_frame
        rows["frame"] = rows.frame.astype(int) - first_frame
    else:
        rows["seconds"] -= time_offset
        video_index.open_by_time(rows.groupby("video").seconds.max().to_dict())
        problems += _frames_as_seconds(rows, video_index, files.source)
    people = _people(rows[rows.has_box], when, numbers[rows.has_box], list(classes))
    units = units or _units(people, video_index, files.source)
    if units == "percent":
        people[BOX] /= 100

    detections = None
    if proposals:
        detections, faults = read_proposals(proposals)
        detections = detections[detections.has_box].assign(
            seconds=lambda rows: rows.seconds - time_offset, file=str(proposals)
        )
        problems += faults
    found = ParsedLabels(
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
    return join_exports(people_only(found, asked, files.source))


def _read_tables(files: LabelFiles, titles: Sequence[str]) -> tuple[pd.DataFrame, list[Problem]]:
    tables, problems = {}, []
    has_csv = any(path.suffix.lower() in (".csv", ".tsv") for path in files.relative)
    for path in files.having(".csv", ".tsv") if has_csv else files.having(".csv", ".tsv", ".txt"):
        header = titles or header_of(path, [VIDEO, SECONDS, FRAME, *ANY_LAYOUT, ACTION, TRACK])
        when = FRAME if list(named_in(header, [SECONDS, FRAME])) == [FRAME.name] else SECONDS
        rows, faults = read_ava_rows(path, TRACK, [when, *box_columns(header, CORNERS), *_kind_column(header)], titles)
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


def _first_frame(rows: pd.DataFrame, video_index: VideoIndex, source: Path) -> int:
    """Only a frame 0, or a frame past the last one from 0, shows where the numbers start."""
    if (rows.frame == 0).any() or not video_index.footage:
        return 0
    if any(last == video_index.frame_count(video) for video, last in rows.groupby("video").frame.max().items()):
        return 1
    raise UserError(f"The frames in {source} may count from 0 or from 1. Import with --first-frame 0 or 1.")


def _frames_as_seconds(rows: pd.DataFrame, video_index: VideoIndex, source: Path) -> list[Problem]:
    """Times past the end of a video, if they would all fit as the numbers of its frames."""
    last = rows.groupby("video").seconds.max()
    late = [name for name, footage in video_index.footage.items() if last[name] > footage.duration + 1]
    if not late or (rows.seconds % 1).any() or any(last[name] > video_index.frame_count(name) for name in late):
        return []
    found = f"{late[0]} lasts {video_index.footage[late[0]].duration:g} s, and is labelled up to {last[late[0]]:g}"
    fix = "if they are, name the file's columns, as in `--columns video,frame,x1,y1,x2,y2,action,person`."
    return [Problem(str(source), None, found, "The times may be frame numbers", fix)]


def _units(people: pd.DataFrame, video_index: VideoIndex, source: Path) -> Units:
    reach = np.abs(people[BOX].to_numpy()).max(axis=1, initial=0)
    if np.count_nonzero(reach > MAX_COORDINATE) <= len(reach) / 2:
        return "fractions"
    # Pixels up to 100 would all lie in one corner of a picture this large.
    if reach.max() <= 105 and any(min(one.width, one.height) >= 200 for one in video_index.footage.values()):
        raise UserError(f"The boxes in {source} may be in pixels or percent. Import with --units pixels or percent.")
    log.info("The boxes are read as pixels.")
    return "pixels"


def _people(rows: pd.DataFrame, when: str, numbers: np.ndarray, classes: list[str]) -> pd.DataFrame:
    """Rows with the same box, by value, are one person."""
    person = rows.groupby(["video", when, *BOX], sort=False).ngroup().to_numpy()
    people = rows[~pd.Series(person).duplicated().to_numpy()].reset_index(drop=True)
    return people.assign(
        actions=gather_names(person[numbers >= 0], numbers[numbers >= 0], classes, np.zeros(len(people), bool))
    )


# JOINED: Rows in AVA's layout, whether they are labels, proposals or predictions.

VIDEO = Column("video", ("videoid", "videoname", "movie", "clip", "clipid", "file", "filename", "name"), text=True)
SECONDS = Column("seconds", ("timestamp", "time", "middleframetimestamp", "timesec", "times", "second", "sec", "t"))
ACTION = Column(
    "action",
    ("actionid", "actionlabel", "actionname", "activity", "label", "labelid", "class", "classid", "classname"),
    text=True,
    optional=True,
)
TRACK = Column("track", ("personid", "person", "trackid", "entityid", "tube", "tubeid"), optional=True, minor=True)
SCORE = Column("score", ("confidence", "conf", "probability", "prob"), optional=True)
NO_ACTION = ("", "-1")
NOT_A_CLASS = re.compile(r"nan|[-+]?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)


def read_ava_rows(
    path: Path, eighth: Column, columns: Sequence[Column] = (SECONDS, *CORNERS), titles: Sequence[str] = ()
) -> tuple[pd.DataFrame, list[Problem]]:
    """`columns` are those of the time and the box. `has_box` is false for a row that only names a keyframe."""
    rows, problems = read_table(path, [VIDEO, *columns, ACTION, eighth], titles)
    rows, when = with_corners(rows), columns[0].name
    rows["video"], rows["action"] = normalize_video_names(rows.video), normalize_class_ids(rows.action)
    finite = np.zeros(len(rows), np.int8)
    for corner in BOX:
        finite += np.isfinite(rows[corner].to_numpy())
    rows["has_box"] = (finite > 0) | (rows.action != "")

    faults = [
        (
            (rows.has_box & (finite < 4)) | ~np.isfinite(rows[when]) | (rows.video == ""),
            ["video", when, *BOX],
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
    if lists := _lists_of_actions(list(rows.action.cat.categories)):
        fix = "write a row for each action, with the same box."
        faults.append((rows.action.isin(lists), ["action"], "A cell holds several actions", fix))
    if when == "frame":
        fix = "if these are seconds, title the column so."
        faults.append(((rows.frame % 1 > 0) | (rows.frame.abs() >= 2**31), ["frame"], "A frame is not whole", fix))
    if eighth is TRACK:
        fix = "if these are scores, the file holds detections: give it as --proposals, or as --pred."
        faults.append(((rows.track % 1 > 0) | np.isinf(rows.track), ["track"], "A person id is not whole", fix))
    bad = np.logical_or.reduce([mask for mask, *_ in faults])
    if not bad.any():
        return rows, problems
    problems += [
        problem for mask, shown, cause, fix in faults for problem in problems_at(path, rows[mask], shown, cause, fix)
    ]
    return rows[~bad].reset_index(drop=True), problems


def _lists_of_actions(names: list[str]) -> list[str]:
    """The cells that list ids, or names of which one is also used alone. A class's own name may have a comma."""
    parts = {name: re.split(r"\s*[|;,]\s*", re.sub(r"""[][\"']""", "", name)) for name in names}
    return [
        name
        for name, some in parts.items()
        if len(some) > 1
        and not NOT_A_CLASS.fullmatch(name)
        and (all(map(str.isdecimal, some)) or any(one and one in parts for one in some))
    ]


def normalize_video_names(videos: pd.Series) -> pd.Categorical:
    return respelled(videos, [name and canonical_name(name) for name in videos.cat.categories])


def read_exclusions(path: Path) -> pd.DataFrame:
    """It may have no rows, as AVA's own file for the test split has none."""
    nothing = pd.DataFrame({"video": pd.Series(dtype=str), "seconds": pd.Series(dtype=float)})
    if not path.stat().st_size:
        return nothing
    try:
        rows, problems = read_table(path, [VIDEO, SECONDS])
    except NoRows:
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
    """In order: ids by their value, names by the alphabet."""
    counts = np.bincount(rows.action.cat.codes, minlength=len(rows.action.cat.categories))
    names = [name for name in rows.action.cat.categories[counts > 0] if name not in NO_ACTION]
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else 0, name))


# JOINED: Another detector's boxes: FAIR's CSV, which repeats a box for each of its labels, or MMAction2's pickle.


def read_proposals(path: Path) -> tuple[pd.DataFrame, list[Problem]]:
    """`has_box` is false for a row that only says that a keyframe was looked at."""
    if path.suffix.lower() in (".pkl", ".pickle"):
        return _read_pickle(path), []
    rows, problems = read_ava_rows(path, SCORE)
    rows = rows.drop_duplicates([*KEYFRAME, *BOX])
    return rows if rows.score.notna().any() else rows.assign(score=1.0), problems


def _read_pickle(path: Path) -> pd.DataFrame:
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
