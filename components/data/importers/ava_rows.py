"""Rows in AVA's layout, whether they are labels, proposals or predictions."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.components.data.reading.dialect import Column
from actorlab.components.data.reading.text_table import problems_at, read_table
from actorlab.components.data.tables import BOX, KEYFRAME
from actorlab.components.errors import Problem, refuse_if_any

VIDEO = Column("video", ("videoid", "videoname", "name", "file", "filename"), text=True)
SECONDS = Column("seconds", ("timestamp", "time", "middleframetimestamp", "second", "sec", "t"))
CORNERS = [
    Column("x1", ("xmin", "xtl", "left")),
    Column("y1", ("ymin", "ytl", "top")),
    Column("x2", ("xmax", "xbr", "right")),
    Column("y2", ("ymax", "ybr", "bottom")),
]
ACTION = Column("action", ("actionid", "actionlabel", "label", "labelid", "class", "classid"), text=True, optional=True)
TRACK = Column("track", ("personid", "person", "trackid", "entityid", "tube", "tubeid"), optional=True)
SCORE = Column("score", ("confidence", "conf", "probability"), optional=True)
NO_ACTION = ("", "-1")


def read_rows(path: Path, eighth: Column) -> tuple[pd.DataFrame, list[Problem]]:
    """`has_box` is false for a row that only names a keyframe. Ids in `action` are spelled one way."""
    rows = read_table(path, [VIDEO, SECONDS, *CORNERS, ACTION, eighth])
    spellings = [re.sub(r"^\+?(-?)0*(\d+)(?:[.,]0*)?$", r"\1\2", text) for text in rows.action.cat.categories]
    codes, names = pd.factorize(pd.Index(spellings, dtype=str))
    rows["action"] = pd.Categorical.from_codes(codes.astype(np.int32)[rows.action.cat.codes], names, validate=False)

    finite = np.zeros(len(rows), np.int8)
    for corner in BOX:
        finite += np.isfinite(rows[corner].to_numpy())
    rows["has_box"] = (finite > 0) | (rows.action != "")
    broken = (rows.has_box & (finite < 4)) | ~np.isfinite(rows.seconds) | (rows.video == "")
    if not broken.any():
        return rows, []
    fix = "give a video and a time, and then either nothing or all of x1, y1, x2 and y2."
    problems = problems_at(path, rows[broken], [*KEYFRAME, *BOX], "A value is missing, NaN or infinite", fix)
    return rows[~broken].reset_index(drop=True), problems


def read_exclusions(path: Path) -> pd.DataFrame:
    """AVA's own file for the test split is empty."""
    if path.is_file() and path.stat().st_size < 64 and not path.read_bytes().strip():
        return pd.DataFrame({"video": pd.Series(dtype=str), "seconds": pd.Series(dtype=float)})
    rows = read_table(path, [VIDEO, SECONDS])
    broken = rows[~np.isfinite(rows.seconds) | (rows.video == "")]
    problems = problems_at(path, broken, KEYFRAME, "A value is missing or NaN", "write rows of video,seconds.")
    refuse_if_any(problems, f"{path} cannot be read.")
    return rows.assign(video=rows.video.astype(str), seconds=rows.seconds.round(6))[KEYFRAME]


def used_actions(rows: pd.DataFrame) -> list[str]:
    """In order: ids by their value, names by the alphabet."""
    counts = np.bincount(rows.action.cat.codes, minlength=len(rows.action.cat.categories))
    names = [name for name in rows.action.cat.categories[counts > 0] if name not in NO_ACTION]
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else 0, name))
