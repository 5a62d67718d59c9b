"""Finds a table's columns by their titles, and knows the ways in which a table may lay out a box."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from actorlab.core.errors import UserError


@dataclass(frozen=True)
class Column:
    """A column that a reader looks for. It holds numbers unless `text` is set."""

    name: str
    aliases: tuple[str, ...] = ()  # other titles that a header may give it
    text: bool = False
    optional: bool = False
    dispensable: bool = False  # an optional column that may be absent even beside titles that are not recognised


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


def require_columns(header: Sequence[str], columns: Sequence[Column], path: Path) -> dict[str, int]:
    """Return each column's position in a header, and raise if one is missing.

    A column that the header does not name is never guessed from its usual position.
    """
    positions = match_columns(header, columns)
    unmatched = [cell for position, cell in enumerate(header) if cell and position not in positions.values()]
    for column in columns:
        if column.name not in positions and (not column.optional or (unmatched and not column.dispensable)):
            raise UserError(
                f"The header of {path} has no {column.name} column. "
                + (f"These titles would also do: {', '.join(column.aliases)}. " if column.aliases else "")
                + (f"These titles were not recognised: {', '.join(unmatched)}. " if unmatched else "")
                + f"Title the columns with these names: {', '.join(column.name for column in columns)}."
            )
    return positions


def match_columns(cells: Sequence[str], columns: Sequence[Column]) -> dict[str, int]:
    """Return the position of each column that these titles name.

    Names win over aliases, and earlier aliases over later.
    """
    titles = [re.sub(r"[\W_]", "", title).lower() for title in cells]
    return {
        column.name: titles.index(title)
        for column in columns
        for title in reversed((column.name, *column.aliases))
        if title in titles
    }


def box_columns(header: Sequence[str], usual: list[Column]) -> list[Column]:
    """Return the layout of boxes that a header names, or `usual` if there is no header.

    Corners win a tie, because a width beside them is that of the picture.
    """
    if not header:
        return usual
    layouts = [CORNERS, CENTRE_AND_SIZE, CORNER_AND_SIZE]
    return max(layouts, key=lambda columns: len(match_columns(header, columns)))


def with_corners(rows: pd.DataFrame) -> pd.DataFrame:
    """Add x1, y1, x2 and y2 to a table whose boxes were read as a point and a size."""
    if "w" not in rows:
        return rows
    x1, y1 = (rows.left, rows.top) if "left" in rows else (rows.cx - rows.w / 2, rows.cy - rows.h / 2)
    return rows.assign(x1=x1, y1=y1, x2=x1 + rows.w, y2=y1 + rows.h)
