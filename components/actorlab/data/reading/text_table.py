"""Tables of numbers as people save them, read at Arrow's speed."""

import codecs
import csv
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from actorlab.core.errors import Problem, UserError
from actorlab.data.reading.columns import Column, named_in, places_in
from actorlab.data.reading.documents import TABLE_LIMIT, require_size, require_utf8

TEXT = pa.dictionary(pa.int32(), pa.string())

log = logging.getLogger(__name__)


def read_table(path: Path, columns: Sequence[Column], titles: Sequence[str] = ()) -> tuple[pd.DataFrame, list[Problem]]:
    """The sound rows, with `row` as their line in the file, and what is wrong with the others.

    An absent cell is NaN, or "" in a column of text. A cell that spells NaN is a problem. `titles` name the columns
    in place of a header.
    """
    require_size(path, TABLE_LIMIT)
    require_utf8(path)
    dialect = sniff(path, columns, titles)
    if unread := [
        title for place, title in enumerate(dialect.header) if title and place not in dialect.places.values()
    ]:
        log.warning("These columns of %s are not read: %s.", path.name, ", ".join(unread))
    texts, numbers = ([one.name for one in columns if one.text == wanted] for wanted in (True, False))
    table = _read_clean(path, dialect, texts, numbers)
    problems: list[Problem] = []
    if table is None:
        table, problems = _read_forgivingly(path, dialect, texts, numbers)
    else:
        table = table.assign(**{name: _tidied(table[name], path) for name in [*texts, SURPLUS]})

    skipped = _is_remark(table, texts, numbers)
    if (longer := (table[SURPLUS] != "") & ~skipped).any():
        cause = f"A row has more cells than {', '.join(dialect.places)}"
        fix = "remove them, or name the columns in a header. With commas as decimal marks, use semicolons."
        problems += problems_at(path, table[longer], [SURPLUS], cause, fix)
        skipped |= longer.to_numpy()
    del table[SURPLUS]
    return table[~skipped].reset_index(drop=True) if skipped.any() else table, problems


def problems_at(path: Path, rows: pd.DataFrame, shown: list[str], cause: str, fix: str) -> list[Problem]:
    """The same problem for each of these rows of a table."""
    return [
        Problem(
            str(path), row, ", ".join(f"{name}={value}" for name, value in zip(shown, values, strict=True)), cause, fix
        )
        for row, *values in rows[["row", *shown]].itertuples(index=False)
    ]


def respelled(text: pd.Series, spellings: Sequence[str]) -> pd.Categorical:
    """A column of text with a new spelling for each of its categories, which costs nothing for each row."""
    codes, distinct = pd.factorize(pd.Index([*spellings, ""], dtype=str))
    return pd.Categorical.from_codes(codes.astype(np.int32)[text.cat.codes], distinct, validate=False)


def _read_clean(path: Path, dialect: Dialect, texts: list[str], numbers: list[str]) -> pd.DataFrame | None:
    """None if some cell is not a number."""
    with suppress(pa.ArrowInvalid):
        table = read_cells(path, dialect, dict.fromkeys([*texts, SURPLUS], TEXT) | dict.fromkeys(numbers, pa.float64()))
        if not any(pc.any(pc.is_nan(table[name])).as_py() for name in numbers):
            return table.to_pandas(split_blocks=True, self_destruct=True, use_threads=False)
    return None


def _read_forgivingly(
    path: Path, dialect: Dialect, texts: list[str], numbers: list[str]
) -> tuple[pd.DataFrame, list[Problem]]:
    """Drops comments and repeated headers, and names every other cell that is not a number."""
    try:
        cells = read_cells(path, dialect, dict.fromkeys([*texts, SURPLUS, *numbers], TEXT)).to_pandas()
    except pa.ArrowInvalid as error:
        raise UserError(f"{path} cannot be read, most likely for a quote that is not closed: {error}") from error
    cells = cells.assign(**{name: _tidied(cells[name], path) for name in [*texts, SURPLUS, *numbers]})
    table = cells.copy()
    for name in numbers:
        spelled = cells[name].cat.categories
        spelled = spelled if dialect.decimal_mark == "." else spelled.str.replace(".", "?").str.replace(",", ".")
        table[name] = pd.to_numeric(spelled, errors="coerce").to_numpy(float)[cells[name].cat.codes]

    first = cells[min(dialect.places, key=dialect.places.__getitem__)].astype(str)
    wordy = table[numbers].isna().all(axis=1)
    passed_over = first.str.startswith(COMMENT) | (first == "#")
    passed_over |= wordy & (first.str.startswith("#") | first.isin(filter(None, dialect.header)))
    problems, spoilt = [], passed_over.copy()
    fix = f"write a plain number, with `{dialect.decimal_mark}` as the decimal mark, or remove the line."
    for name in numbers:
        bad = ~passed_over & table[name].isna() & (cells[name] != "")
        problems += problems_at(path, cells[bad], [name], "A value is NaN or not a number", fix)
        spoilt |= bad
    return table[~spoilt].reset_index(drop=True), sorted(problems, key=lambda problem: problem.row or 0)


def _is_remark(table: pd.DataFrame, texts: list[str], numbers: list[str]) -> np.ndarray:
    """Blank rows and comments. `#1` followed by numbers is data."""

    def matches(name: str, pattern: str) -> np.ndarray:
        return np.asarray(table[name].cat.categories.str.match(pattern), bool)[table[name].cat.codes]

    remark = np.logical_and.reduce([table[name].isna().to_numpy() for name in numbers])
    for name in texts[:1]:
        remark = (remark & matches(name, "#|$")) | matches(name, COMMENT)
    return remark


def _tidied(text: pd.Series, path: Path) -> pd.Categorical:
    """Also drops the apostrophe that guards a name in a spreadsheet."""
    values = text.cat.categories.astype(str)
    if len(broken := values[values.str.contains("\n")]):
        raise UserError(f"{path} has a quote that is not closed on its line, at {broken[0].splitlines()[0]!r}.")
    values = values.str.strip("\ufeff \t\xa0").str.normalize("NFC")
    return respelled(text, values.str.replace(r"^'([=+\-@])", r"\1", regex=True))


def normalize_class_ids(classes: pd.Series) -> pd.Categorical:
    """007 and 7.0 are both 7."""
    return respelled(
        classes, [re.sub(r"^\+?(-?)0*(\d+)(?:[.,]0*)?$", r"\1\2", text) for text in classes.cat.categories]
    )


# JOINED: How a table of numbers was saved, judged from its first lines.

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


# JOINED: Reading a table's rows with Arrow, whatever their widths, and keeping their line numbers.

SURPLUS = "surplus"  # the first cell past the known columns, in a table with no header


def read_cells(path: Path, dialect: Dialect, types: dict[str, pa.DataType]) -> pa.Table:
    """With `row`, the line of the file. Arrow reads rows of one width, so each other width is read apart."""
    odd: list[arrow_csv.InvalidRow] = []

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        odd.append(row)
        return "skip"

    with pa.OSFile(str(path)) as file:
        file.seek(dialect.first_byte)
        source = (
            pa.BufferReader(_normalize_whitespace(file.read(), dialect))
            if dialect.separator == " " or dialect.doubled_returns
            else file
        )
        tables = [_parse(source, dialect, types, dialect.width, set_aside)]
    by_width: dict[int, list[arrow_csv.InvalidRow]] = defaultdict(list)
    for row in odd:
        by_width[row.actual_columns].append(row)
    lines = [np.delete(np.arange(len(tables[0]) + len(odd), dtype=np.int32), [row.number - 1 for row in odd])]
    for width, rows in by_width.items():
        text = "".join(f"{row.text}\n" for row in rows)
        if text.count("\n") > len(rows):
            line = next(row.number for row in rows if "\n" in row.text) - 1 + dialect.first_line
            raise pa.ArrowInvalid(f"row {line} runs on past its line")
        tables.append(_parse(pa.BufferReader(text.encode()), dialect, types, width, None))
        lines.append(np.array([row.number - 1 for row in rows], np.int32))
    table = pa.concat_tables(tables).append_column("row", [np.concatenate(lines) + dialect.first_line])
    return table.take(np.argsort(table["row"].to_numpy())) if odd else table


def _normalize_whitespace(content: bytes, dialect: Dialect) -> bytes:
    """Arrow would count a doubled return as two lines, and each of several spaces as a separator."""
    content = content.replace(DOUBLED_RETURN, b"\n")
    return re.sub(rb"(?m)(?:^|(?<=\r)) +| +(?= |\r|$)", b"", content) if dialect.separator == " " else content


def _parse(
    source: pa.NativeFile,
    dialect: Dialect,
    types: dict[str, pa.DataType],
    width: int,
    on_odd_row: Callable[[arrow_csv.InvalidRow], str] | None,
) -> pa.Table:
    names = {place: name for name, place in dialect.places.items()}
    if not dialect.header:
        names[len(names)] = SURPLUS
    return arrow_csv.read_csv(
        source,
        # One thread, because only then does Arrow know the line of an odd row.
        arrow_csv.ReadOptions(column_names=[names.get(place, str(place)) for place in range(width)], use_threads=False),
        arrow_csv.ParseOptions(delimiter=dialect.separator, ignore_empty_lines=False, invalid_row_handler=on_odd_row),
        arrow_csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            include_missing_columns=True,
            null_values=[""],
            decimal_point=dialect.decimal_mark,
        ),
    )
