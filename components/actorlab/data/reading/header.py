"""Finding a table's columns by their titles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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
