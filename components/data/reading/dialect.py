"""How a table of numbers was saved, judged from its first lines."""

import codecs
import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

from actorlab.components.data.reading.header import Column, is_header, places_in
from actorlab.components.errors import UserError

SEPARATORS = ",;\t| "
HEAD_BYTES = 2**16
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
COMMENT = "# "


class NoRows(UserError):
    pass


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
    """Columns are in the given order, unless a header says otherwise. Titles above the data are passed over."""
    with path.open("rb") as file:
        raw = (file.read(HEAD_BYTES) + file.readline(HEAD_BYTES)).splitlines(keepends=True)
    lines = [line.removeprefix(codecs.BOM_UTF8).decode(errors="replace").rstrip("\r\n") for line in raw]
    separator = max(SEPARATORS, key=lambda mark: sum(len(_numbers(_cells(line, mark))) for line in lines))
    rows = [_cells(line, separator) for line in lines]

    header_at = next((n for n, row in enumerate(rows[:50]) if is_header(row, columns) and not _numbers(row)), -1)
    data = [n for n in range(header_at + 1, len(rows)) if _numbers(rows[n]) and not lines[n].startswith(COMMENT)]
    if not data:
        raise NoRows(f"{path} has no rows of {', '.join(column.name for column in columns)}.")
    if header_at >= 0:
        header, start = rows[header_at], header_at + 1
        example = max((rows[n] for n in data), key=len)
        places = places_in(header, [bool(NUMBER.fullmatch(cell)) for cell in example], columns, path)
    else:
        # A line that begins as the data does is a spoilt row, not a title.
        firsts = {rows[n][0] for n in data}
        header, start = [], next(n for n, row in enumerate(rows) if row and row[0] in firsts)
        places = {column.name: place for place, column in enumerate(columns)}
    numbers = [cell for n in data for cell in _numbers(rows[n])]
    commas, points = (sum(mark in cell for cell in numbers) for mark in ",.")
    width = mode(len(rows[n]) for n in data)
    return Dialect(separator, ",."[points >= commas], places, header, width, start + 1, sum(map(len, raw[:start])))


def _cells(line: str, separator: str) -> list[str]:
    line = " ".join(filter(None, line.split(" "))) if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])]


def _numbers(cells: list[str]) -> list[str]:
    return [cell for cell in cells[1:] if NUMBER.fullmatch(cell)]
