"""The columns in which a table may give a frame, and a box: two corners, or a corner or the centre with a size."""

from collections.abc import Sequence

import pandas as pd

from actorlab.data.reading.header import Column, named_in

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
