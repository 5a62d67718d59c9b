"""Rows in AVA's layout, whether they are labels, proposals or predictions."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, refuse_if_any
from actorlab.data.importers.box_columns import CORNERS, with_corners
from actorlab.data.reading.dialect import NoRows
from actorlab.data.reading.header import Column
from actorlab.data.reading.text_table import problems_at, read_table, respelled
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.data.video_files import bare_name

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


def read_rows(
    path: Path, eighth: Column, columns: Sequence[Column] = (SECONDS, *CORNERS), titles: Sequence[str] = ()
) -> tuple[pd.DataFrame, list[Problem]]:
    """`columns` are those of the time and the box. `has_box` is false for a row that only names a keyframe."""
    rows, problems = read_table(path, [VIDEO, *columns, ACTION, eighth], titles)
    rows, when = with_corners(rows), columns[0].name
    rows["video"], rows["action"] = video_names(rows.video), class_ids(rows.action)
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


def video_names(videos: pd.Series) -> pd.Categorical:
    return respelled(videos, [name and bare_name(name) for name in videos.cat.categories])


def class_ids(classes: pd.Series) -> pd.Categorical:
    """007 and 7.0 are both 7."""
    return respelled(
        classes, [re.sub(r"^\+?(-?)0*(\d+)(?:[.,]0*)?$", r"\1\2", text) for text in classes.cat.categories]
    )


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
    refuse_if_any(problems, f"{path} cannot be read.")
    return pd.DataFrame({"video": video_names(rows.video), "seconds": rows.seconds.round(6)}).astype({"video": str})


def used_actions(rows: pd.DataFrame) -> list[str]:
    """In order: ids by their value, names by the alphabet."""
    counts = np.bincount(rows.action.cat.codes, minlength=len(rows.action.cat.categories))
    names = [name for name in rows.action.cat.categories[counts > 0] if name not in NO_ACTION]
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else 0, name))
