"""Finding a table's columns by their titles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from actorlab.components.errors import UserError

# Titles whose meaning is plain. A column under one of these is never taken for another because of its place.
PLAIN_TITLES = {"frame", "seconds", "timestamp", "w", "h", "width", "height", "x2", "y2", "xmax", "ymax", "score"}
PLAIN_TITLES |= {"confidence", "track", "trackid", "personid"}


@dataclass(frozen=True)
class Column:
    name: str
    aliases: tuple[str, ...] = ()  # other titles that a header may give it
    text: bool = False
    optional: bool = False
    minor: bool = False  # missing it under an unfamiliar title would change no result


def is_header(cells: list[str], columns: Sequence[Column]) -> bool:
    return len(_named(cells, columns)) >= 2


def places_in(header: list[str], example: list[bool], columns: Sequence[Column], path: Path) -> dict[str, int]:
    """Where each column is. `example` says which cells of the first row are numbers."""
    places, titles = _named(header, columns), list(map(_letters, header))
    usual = {column.name: place for place, column in enumerate(columns)}
    if places.items() <= usual.items():  # an unfamiliar title where a column usually stands is that column
        for column, title, is_number in zip(columns, titles, example, strict=False):
            if title not in PLAIN_TITLES and (is_number or not column.minor):
                places.setdefault(column.name, usual[column.name])
    spare = [cell for place, cell in enumerate(header) if cell and place not in places.values()]
    for column in columns:
        if column.name not in places and (not column.optional or (spare and not column.minor)):
            raise UserError(
                f"The header of {path} has no {column.name} column (or {', '.join(column.aliases) or 'the like'}), "
                f"and {spare or 'no others'} are left over. Give these columns: {', '.join(usual)}."
            )
    return places


def _named(cells: list[str], columns: Sequence[Column]) -> dict[str, int]:
    """A column's own name beats its aliases, and earlier aliases beat later ones."""
    titles = list(map(_letters, cells))
    return {
        column.name: titles.index(title)
        for column in columns
        for title in reversed((column.name, *column.aliases))
        if title in titles
    }


def _letters(title: str) -> str:
    return re.sub(r"[\W_]", "", title).lower()
