"""How a table of numbers was saved, judged from its first lines."""

import codecs
import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

from actorlab.components.data.reading.documents import not_utf8
from actorlab.components.errors import UserError

SEPARATORS = ",;\t| "
HEAD_BYTES = 2**16
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Column:
    name: str
    aliases: tuple[str, ...] = ()  # other titles that a header may give it
    text: bool = False
    optional: bool = False


@dataclass(frozen=True)
class Dialect:
    separator: str
    decimal_mark: str
    places: dict[str, int]  # of each column, in a row
    header: list[str]  # empty if there is none
    width: int  # of most rows
    first_line: int  # of the data, from 1
    first_byte: int


def sniff(path: Path, columns: Sequence[Column]) -> Dialect:
    """Columns are in the given order, unless a header names them all. Titles above the data are passed over."""
    with path.open("rb") as file:
        raw = (file.read(HEAD_BYTES) + file.readline(HEAD_BYTES)).splitlines(keepends=True)
    try:
        lines = [line.removeprefix(codecs.BOM_UTF8).decode().rstrip("\r\n") for line in raw]
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    if any("\0" in line for line in lines):
        raise not_utf8(path)
    separator = max(SEPARATORS, key=lambda mark: sum(len(_numbers(_cells(line, mark))) for line in lines))
    rows = [_cells(line, separator) for line in lines]

    headers = [(number, places) for number, row in enumerate(rows[:50]) if (places := _places(row, columns))]
    after, places = (headers[0][0] + 1, headers[0][1]) if headers else (0, {})
    data = [number for number in range(after, len(rows)) if _is_data(rows[number], lines[number])]
    if not data:
        raise UserError(f"{path} has no rows of {', '.join(column.name for column in columns)}.")
    if not places:
        places = {column.name: place for place, column in enumerate(columns)}
        if longer := [number for number in data if any(rows[number][len(columns) :])]:
            raise UserError(
                f"{path}, row {longer[0] + 1}, has more cells than {', '.join(places)}. Remove the others, name "
                "the columns in a header, or, if commas are both separators and decimal marks, use semicolons."
            )
    numbers = [cell for number in data for cell in _numbers(rows[number])]
    commas, points = (sum(mark in cell for cell in numbers) for mark in ",.")
    header = rows[after - 1] if after else []
    width = mode(len(rows[number]) for number in data)
    start = after or data[0]
    return Dialect(separator, ",."[points >= commas], places, header, width, start + 1, sum(map(len, raw[:start])))


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator), [])]


def _numbers(cells: list[str]) -> list[str]:
    return [cell for cell in cells[1:] if NUMBER.fullmatch(cell)]


def _is_data(cells: list[str], line: str) -> bool:
    return bool(_numbers(cells)) and not line.startswith("# ")


def _places(cells: list[str], columns: Sequence[Column]) -> dict[str, int]:
    """Where each column is, if these cells are a header that names all that are needed."""
    titles = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    places = {
        column.name: place
        for column in columns
        for place, title in reversed(list(enumerate(titles)))
        if title in (column.name, *column.aliases)
    }
    if not all(column.optional or column.name in places for column in columns):
        return {}
    # An unfamiliar title where a column usually stands is still that column.
    usual = {column.name: place for place, column in enumerate(columns)}
    return usual if places.items() <= usual.items() else places
