"""Reads CSV files and similar tables as people save them, with Arrow, and keeps each row's line number.

The separator, the decimal mark, and any titles, header and comments are detected from the first lines.
"""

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
from actorlab.data.reading.columns import Column, match_columns, require_columns
from actorlab.data.reading.documents import TABLE_LIMIT, require_size, require_utf8

TEXT = pa.dictionary(pa.int32(), pa.string())

SEPARATORS = ",;\t| "
HEAD_BYTES = 2**16
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
COMMENT = "# "
DOUBLED_RETURN = b"\r\r\n"  # how Python's csv module ends a line on Windows, unless it is told otherwise
LINE = re.compile(rb"[^\r\n]*(?:\r\r\n|\r\n|\r|\n)|[^\r\n]+")

EXTRA = "extra"  # the first cell past the known columns, in a table with no header

log = logging.getLogger(__name__)


class EmptyTableError(UserError):
    """A table has no rows of data."""


def read_table(path: Path, columns: Sequence[Column], titles: Sequence[str] = ()) -> tuple[pd.DataFrame, list[Problem]]:
    """Return a table's valid rows, with their line numbers as `row`, and the problems of the other rows.

    An absent cell is NaN, or "" in a text column, which is categorical. A cell that spells NaN is a problem. `titles`
    name the columns in place of a header.
    """
    require_size(path, TABLE_LIMIT)
    require_utf8(path)
    dialect = _sniff(path, columns, titles)
    if unread := [
        title for position, title in enumerate(dialect.header) if title and position not in dialect.positions.values()
    ]:
        log.warning("These columns of %s are not read: %s.", path.name, ", ".join(unread))
    texts, numbers = ([column.name for column in columns if column.text == wanted] for wanted in (True, False))
    table = _read_typed(path, dialect, texts, numbers)
    problems: list[Problem] = []
    if table is None:
        table, problems = _read_as_text(path, dialect, texts, numbers)
    else:
        table = table.assign(**{name: _clean_text(table[name], path) for name in [*texts, EXTRA]})

    skipped = _is_blank_or_comment(table, texts, numbers)
    if (longer := (table[EXTRA] != "") & ~skipped).any():
        cause = f"A row has more cells than {', '.join(dialect.positions)}"
        fix = "remove the extra cells, or name the columns in a header. With decimal commas, use semicolons."
        problems += problems_at(path, table[longer], [EXTRA], cause, fix)
        skipped |= longer.to_numpy()
    del table[EXTRA]
    return table[~skipped].reset_index(drop=True) if skipped.any() else table, problems


def read_header(path: Path, columns: Sequence[Column]) -> list[str]:
    """Return the titles in a table's header, or [] if it has none. `columns` are all that it might name."""
    return _read_head(path, columns).header


def problems_at(path: Path, rows: pd.DataFrame, shown: list[str], cause: str, fix: str) -> list[Problem]:
    """Report the same problem for each of these rows, quoting the columns `shown`."""
    return [
        Problem(
            str(path), row, ", ".join(f"{name}={value}" for name, value in zip(shown, values, strict=True)), cause, fix
        )
        for row, *values in rows[["row", *shown]].itertuples(index=False)
    ]


def map_categories(text: pd.Series, categories: Sequence[str]) -> pd.Categorical:
    """Replace the categories of a text column, joining any that become equal. No row's text is touched."""
    codes, distinct = pd.factorize(pd.Index([*categories, ""], dtype=str))
    return pd.Categorical.from_codes(codes.astype(np.int32)[text.cat.codes], distinct, validate=False)


def normalize_class_ids(classes: pd.Series) -> pd.Categorical:
    """Normalise the numbers in a text column, so that 007 and 7.0 both become 7."""
    return map_categories(
        classes, [re.sub(r"^\+?(-?)0*(\d+)(?:[.,]0*)?$", r"\1\2", text) for text in classes.cat.categories]
    )


@dataclass(frozen=True)
class _Dialect:
    """How a table was saved."""

    separator: str
    decimal_mark: str
    positions: dict[str, int]  # of each column in a row
    header: list[str]  # empty if there is none
    width: int  # the number of cells in most rows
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


def _sniff(path: Path, columns: Sequence[Column], titles: Sequence[str] = ()) -> _Dialect:
    """Detect a table's dialect. Columns are in the given order, unless `titles` or else a header says otherwise."""
    head = _read_head(path, columns)
    header = list(titles) or head.header
    positions = (
        require_columns(header, columns, path)
        if header
        else {column.name: position for position, column in enumerate(columns)}
    )
    numbers = [cell for n in head.data for cell in _numbers(head.rows[n])]
    commas, points = (sum(mark in cell for cell in numbers) for mark in ",.")
    width, first_byte = mode(len(head.rows[n]) for n in head.data), sum(map(len, head.raw[: head.start]))
    doubled = any(line.endswith(DOUBLED_RETURN) for line in head.raw)
    return _Dialect(
        head.separator, ",."[points >= commas], positions, header, width, head.start + 1, first_byte, doubled
    )


def _read_head(path: Path, columns: Sequence[Column]) -> _Head:
    require_size(path, TABLE_LIMIT)
    with path.open("rb") as file:
        raw = LINE.findall(file.read(HEAD_BYTES) + file.readline(HEAD_BYTES))
    lines = [line.removeprefix(codecs.BOM_UTF8).decode(errors="replace").rstrip("\r\n") for line in raw]
    separator = max(SEPARATORS, key=lambda mark: sum(len(_numbers(_cells(line, mark))) for line in lines))
    rows = [_cells(line, separator) for line in lines]

    at = next((n for n, row in enumerate(rows[:50]) if len(match_columns(row, columns)) >= 2 and not _numbers(row)), -1)
    data = [n for n in range(at + 1, len(rows)) if _numbers(rows[n]) and not lines[n].startswith(COMMENT)]
    if not data:
        require_utf8(path)
        raise EmptyTableError(f"{path} has no rows of {', '.join(column.name for column in columns)}.")
    if at >= 0:
        return _Head(raw, separator, rows, rows[at], data, at + 1)
    # A line that begins as the data does is a bad row, not a title.
    firsts = {rows[n][0] for n in data}
    start = next(n for n, row in enumerate(rows) if row and row[0] in firsts)
    # A line with a word above each column is a header too, even if none of its words is known.
    above = next((rows[n] for n in reversed(range(start)) if any(rows[n]) and not lines[n].startswith(COMMENT)), [])
    filled = max(len(list(filter(None, rows[n]))) for n in data)
    is_header = len(list(filter(None, above))) == filled and (filled > 2 or bool(match_columns(above, columns)))
    return _Head(raw, separator, rows, above if is_header else [], data, start)


def _cells(line: str, separator: str) -> list[str]:
    line = " ".join(filter(None, line.split(" "))) if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])]


def _numbers(cells: list[str]) -> list[str]:
    return [cell for cell in cells[1:] if NUMBER.fullmatch(cell)]


def _read_typed(path: Path, dialect: _Dialect, texts: list[str], numbers: list[str]) -> pd.DataFrame | None:
    """Read the table the fast way, with numbers parsed by Arrow. Return None if some cell is not a number."""
    with suppress(pa.ArrowInvalid):
        table = _read_cells(path, dialect, dict.fromkeys([*texts, EXTRA], TEXT) | dict.fromkeys(numbers, pa.float64()))
        if not any(pc.any(pc.is_nan(table[name])).as_py() for name in numbers):
            return table.to_pandas(split_blocks=True, self_destruct=True, use_threads=False)
    return None


def _read_as_text(
    path: Path, dialect: _Dialect, texts: list[str], numbers: list[str]
) -> tuple[pd.DataFrame, list[Problem]]:
    """Read every cell as text, drop comments and repeated headers, and report other cells that are not numbers."""
    try:
        cells = _read_cells(path, dialect, dict.fromkeys([*texts, EXTRA, *numbers], TEXT)).to_pandas()
    except pa.ArrowInvalid as error:
        raise UserError(f"{path} cannot be read, most likely because of a quote that is not closed: {error}") from error
    cells = cells.assign(**{name: _clean_text(cells[name], path) for name in [*texts, EXTRA, *numbers]})
    table = cells.copy()
    for name in numbers:
        strings = cells[name].cat.categories
        strings = strings if dialect.decimal_mark == "." else strings.str.replace(".", "?").str.replace(",", ".")
        table[name] = pd.to_numeric(strings, errors="coerce").to_numpy(float)[cells[name].cat.codes]

    first = cells[min(dialect.positions, key=dialect.positions.__getitem__)].astype(str)
    no_numbers = table[numbers].isna().all(axis=1)
    skipped = first.str.startswith(COMMENT) | (first == "#")
    skipped |= no_numbers & (first.str.startswith("#") | first.isin(filter(None, dialect.header)))
    problems, dropped = [], skipped.copy()
    fix = f"write a plain number, with `{dialect.decimal_mark}` as the decimal mark, or remove the line."
    for name in numbers:
        bad = ~skipped & table[name].isna() & (cells[name] != "")
        problems += problems_at(path, cells[bad], [name], "A value is NaN or not a number", fix)
        dropped |= bad
    return table[~dropped].reset_index(drop=True), sorted(problems, key=lambda problem: problem.row or 0)


def _is_blank_or_comment(table: pd.DataFrame, texts: list[str], numbers: list[str]) -> np.ndarray:
    """Return a mask of the blank rows and comments. `#1` followed by numbers is data."""

    def matches(name: str, pattern: str) -> np.ndarray:
        return np.asarray(table[name].cat.categories.str.match(pattern), bool)[table[name].cat.codes]

    is_comment = np.logical_and.reduce([table[name].isna().to_numpy() for name in numbers])
    for name in texts[:1]:
        is_comment = (is_comment & matches(name, "#|$")) | matches(name, COMMENT)
    return is_comment


def _clean_text(text: pd.Series, path: Path) -> pd.Categorical:
    """Strip and normalise a text column, and remove the apostrophe that `escape_formulas` adds."""
    values = text.cat.categories.astype(str)
    if len(broken := values[values.str.contains("\n")]):
        raise UserError(f"{path} has a quote that is not closed on its line, at {broken[0].splitlines()[0]!r}.")
    values = values.str.strip("\ufeff \t\xa0").str.normalize("NFC")
    return map_categories(text, values.str.replace(r"^'([=+\-@])", r"\1", regex=True))


def _read_cells(path: Path, dialect: _Dialect, types: dict[str, pa.DataType]) -> pa.Table:
    """Read the cells, with their line as `row`. Arrow reads rows of one width, so other widths are read apart."""
    irregular: list[arrow_csv.InvalidRow] = []

    def skip_row(row: arrow_csv.InvalidRow) -> str:
        irregular.append(row)
        return "skip"

    with pa.OSFile(str(path)) as file:
        file.seek(dialect.first_byte)
        source = (
            pa.BufferReader(_normalize_whitespace(file.read(), dialect))
            if dialect.separator == " " or dialect.doubled_returns
            else file
        )
        tables = [_parse(source, dialect, types, dialect.width, skip_row)]
    by_width: dict[int, list[arrow_csv.InvalidRow]] = defaultdict(list)
    for row in irregular:
        by_width[row.actual_columns].append(row)
    lines = [
        np.delete(np.arange(len(tables[0]) + len(irregular), dtype=np.int32), [row.number - 1 for row in irregular])
    ]
    for width, rows in by_width.items():
        text = "".join(f"{row.text}\n" for row in rows)
        if text.count("\n") > len(rows):
            line = next(row.number for row in rows if "\n" in row.text) - 1 + dialect.first_line
            raise pa.ArrowInvalid(f"row {line} continues on the next line")
        tables.append(_parse(pa.BufferReader(text.encode()), dialect, types, width, None))
        lines.append(np.array([row.number - 1 for row in rows], np.int32))
    table = pa.concat_tables(tables).append_column("row", [np.concatenate(lines) + dialect.first_line])
    return table.take(np.argsort(table["row"].to_numpy())) if irregular else table


def _normalize_whitespace(content: bytes, dialect: _Dialect) -> bytes:
    """Rewrite doubled returns and runs of spaces, which Arrow would count as two lines and several separators."""
    content = content.replace(DOUBLED_RETURN, b"\n")
    return re.sub(rb"(?m)(?:^|(?<=\r)) +| +(?= |\r|$)", b"", content) if dialect.separator == " " else content


def _parse(
    source: pa.NativeFile,
    dialect: _Dialect,
    types: dict[str, pa.DataType],
    width: int,
    on_irregular_row: Callable[[arrow_csv.InvalidRow], str] | None,
) -> pa.Table:
    names = {position: name for name, position in dialect.positions.items()}
    if not dialect.header:
        names[len(names)] = EXTRA
    return arrow_csv.read_csv(
        source,
        # One thread, because only then does Arrow know the line of an irregular row.
        arrow_csv.ReadOptions(
            column_names=[names.get(position, str(position)) for position in range(width)], use_threads=False
        ),
        arrow_csv.ParseOptions(
            delimiter=dialect.separator, ignore_empty_lines=False, invalid_row_handler=on_irregular_row
        ),
        arrow_csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            include_missing_columns=True,
            null_values=[""],
            decimal_point=dialect.decimal_mark,
        ),
    )
