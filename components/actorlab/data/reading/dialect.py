"""How a table of numbers was saved, judged from its first lines."""

import codecs
import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

from actorlab.core.errors import UserError
from actorlab.data.reading.documents import TABLE_LIMIT, require_size, require_utf8
from actorlab.data.reading.header import Column, named_in, places_in

SEPARATORS = ",;\t| "
HEAD_BYTES = 2**16
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
COMMENT = "# "
DOUBLED_RETURN = b"\r\r\n"  # how Python's csv module ends a line on Windows, unless it is told otherwise
LINE = re.compile(rb"[^\r\n]*(?:\r\r\n|\r\n|\r|\n)|[^\r\n]+")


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
    doubled_returns: bool


@dataclass(frozen=True)
class _Head:
    """The first lines of a table."""

    raw: list[bytes]
    separator: str
    rows: list[list[str]]
    header: list[str]
    data: list[int]  # the lines that hold numbers, from 0
    start: int  # the first line after the titles and the header


def sniff(path: Path, columns: Sequence[Column], titles: Sequence[str] = ()) -> Dialect:
    """Columns are in the given order, unless `titles` or else a header says otherwise."""
    head = _read_head(path, columns)
    header = list(titles) or head.header
    places = places_in(header, columns, path) if header else {one.name: place for place, one in enumerate(columns)}
    numbers = [cell for n in head.data for cell in _numbers(head.rows[n])]
    commas, points = (sum(mark in cell for cell in numbers) for mark in ",.")
    width, first_byte = mode(len(head.rows[n]) for n in head.data), sum(map(len, head.raw[: head.start]))
    doubled = any(line.endswith(DOUBLED_RETURN) for line in head.raw)
    return Dialect(head.separator, ",."[points >= commas], places, header, width, head.start + 1, first_byte, doubled)


def header_of(path: Path, columns: Sequence[Column]) -> list[str]:
    """The titles in a table's header, or none. `columns` are all that it might name."""
    return _read_head(path, columns).header


def _read_head(path: Path, columns: Sequence[Column]) -> _Head:
    require_size(path, TABLE_LIMIT)
    with path.open("rb") as file:
        raw = LINE.findall(file.read(HEAD_BYTES) + file.readline(HEAD_BYTES))
    lines = [line.removeprefix(codecs.BOM_UTF8).decode(errors="replace").rstrip("\r\n") for line in raw]
    separator = max(SEPARATORS, key=lambda mark: sum(len(_numbers(_cells(line, mark))) for line in lines))
    rows = [_cells(line, separator) for line in lines]

    at = next((n for n, row in enumerate(rows[:50]) if len(named_in(row, columns)) >= 2 and not _numbers(row)), -1)
    data = [n for n in range(at + 1, len(rows)) if _numbers(rows[n]) and not lines[n].startswith(COMMENT)]
    if not data:
        require_utf8(path)
        raise NoRows(f"{path} has no rows of {', '.join(column.name for column in columns)}.")
    if at >= 0:
        return _Head(raw, separator, rows, rows[at], data, at + 1)
    # A line that begins as the data does is a spoilt row, not a title.
    firsts = {rows[n][0] for n in data}
    start = next(n for n, row in enumerate(rows) if row and row[0] in firsts)
    # A line with a word above each column is a header too, though we know none of its words.
    above = next((rows[n] for n in reversed(range(start)) if any(rows[n]) and not lines[n].startswith(COMMENT)), [])
    filled = max(len(list(filter(None, rows[n]))) for n in data)
    is_header = len(list(filter(None, above))) == filled and (filled > 2 or bool(named_in(above, columns)))
    return _Head(raw, separator, rows, above if is_header else [], data, start)


def _cells(line: str, separator: str) -> list[str]:
    line = " ".join(filter(None, line.split(" "))) if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])]


def _numbers(cells: list[str]) -> list[str]:
    return [cell for cell in cells[1:] if NUMBER.fullmatch(cell)]
