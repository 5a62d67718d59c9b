"""Finding a table's columns by their titles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from actorlab.core.errors import UserError


@dataclass(frozen=True)
class Column:
    name: str
    aliases: tuple[str, ...] = ()  # other titles that a header may give it
    text: bool = False
    optional: bool = False
    minor: bool = False  # the table can be read without it, even if it may be there under an unfamiliar title


def places_in(header: Sequence[str], columns: Sequence[Column], path: Path) -> dict[str, int]:
    """Where each column is. One that the header does not name is never taken from its usual place."""
    places = named_in(header, columns)
    spare = [cell for place, cell in enumerate(header) if cell and place not in places.values()]
    for column in columns:
        if column.name not in places and (not column.optional or (spare and not column.minor)):
            raise UserError(
                f"The header of {path} has no {column.name} column (or {', '.join(column.aliases) or 'the like'}), "
                f"and {spare or 'no others'} are left over. Title the columns with these names: "
                f"{', '.join(column.name for column in columns)}."
            )
    return places


def named_in(cells: Sequence[str], columns: Sequence[Column]) -> dict[str, int]:
    """The place of each column that these titles name. Its own name beats its aliases, and earlier aliases later."""
    titles = [re.sub(r"[\W_]", "", title).lower() for title in cells]
    return {
        column.name: titles.index(title)
        for column in columns
        for title in reversed((column.name, *column.aliases))
        if title in titles
    }


# JOINED: The columns in which a table may give a frame, and a box: two corners, or a corner or the centre with a size.

FRAME = Column("frame", ("frameid", "frameno", "framenum", "framenumber", "frameindex", "frameidx"))
CORNERS = [
    Column("x1", ("xmin", "xtl", "left", "bboxx1")),
    Column("y1", ("ymin", "ytl", "top", "bboxy1")),
    Column("x2", ("xmax", "xbr", "right", "bboxx2")),
    Column("y2", ("ymax", "ybr", "bottom", "bboxy2")),
]
SIZE = [
    Column("w", ("bbwidth", "bboxwidth", "bboxw", "width")),
    Column("h", ("bbheight", "bboxheight", "bboxh", "height")),
]
CORNER_AND_SIZE = [
    Column("left", ("bbleft", "bboxleft", "bboxx", "x1", "xmin", "xtl", "x")),
    Column("top", ("bbtop", "bboxtop", "bboxy", "y1", "ymin", "ytl", "y")),
    *SIZE,
]
CENTRE_AND_SIZE = [
    Column("cx", ("xc", "xcenter", "xcentre", "centerx", "centrex")),
    Column("cy", ("yc", "ycenter", "ycentre", "centery", "centrey")),
    *SIZE,
]
ANY_LAYOUT = [*CORNERS, *CENTRE_AND_SIZE, *CORNER_AND_SIZE[:2]]


def box_columns(header: Sequence[str], usual: list[Column]) -> list[Column]:
    """The layout that a header names. Corners come first, because beside them a width is the picture's."""
    if not header:
        return usual
    layouts = [CORNERS, CENTRE_AND_SIZE, CORNER_AND_SIZE]
    return max(layouts, key=lambda columns: len(named_in(header, columns)))


def with_corners(rows: pd.DataFrame) -> pd.DataFrame:
    """A table that was read in any layout, with x1, y1, x2 and y2."""
    if "w" not in rows:
        return rows
    x1, y1 = (rows.left, rows.top) if "left" in rows else (rows.cx - rows.w / 2, rows.cy - rows.h / 2)
    return rows.assign(x1=x1, y1=y1, x2=x1 + rows.w, y2=y1 + rows.h)
