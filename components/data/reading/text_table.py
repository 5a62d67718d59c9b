"""Tables of numbers as people save them, read at Arrow's speed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from actorlab.components.data.reading.dialect import Column, Dialect, sniff
from actorlab.components.data.reading.documents import TABLE_LIMIT, not_utf8, require_size
from actorlab.components.errors import Problem, refuse_if_any

TEXT = pa.dictionary(pa.int32(), pa.string())


def read_table(path: Path, columns: Sequence[Column]) -> pd.DataFrame:
    """The columns, and `row`: the line of the file. An absent cell is NaN, or "" in a column of text."""
    require_size(path, TABLE_LIMIT)
    dialect = sniff(path, columns)
    try:
        table = _read(path, dialect, columns, pa.float64())
    except pa.ArrowInvalid:
        table = _read_forgivingly(path, dialect, columns)
    for column in columns:
        if column.text:
            table[column.name] = _stripped(table[column.name])
    blank = np.ones(len(table), bool)
    for column in columns:
        cells = table[column.name]
        if column.text:  # a comment has no other cell, so it is blank too
            blank &= np.asarray(cells.cat.categories.str.fullmatch("(#.*)?"))[cells.cat.codes]
        else:
            blank &= cells.isna().to_numpy()
    return table[~blank].reset_index(drop=True) if blank.any() else table


def problems_at(path: Path, rows: pd.DataFrame, shown: list[str], cause: str, fix: str) -> list[Problem]:
    """The same problem for each of these rows of a table."""
    return [
        Problem(str(path), row, ", ".join(map("{}={}".format, shown, values)), cause, fix)
        for row, *values in rows[["row", *shown]].itertuples(index=False)
    ]


def _read(path: Path, dialect: Dialect, columns: Sequence[Column], number: pa.DataType) -> pd.DataFrame:
    """Arrow reads rows of one width, so each other width is gathered and read apart."""
    parse = partial(_parse, dialect, {column.name: TEXT if column.text else number for column in columns})
    odd: list[csv.InvalidRow] = []

    def set_aside(row: csv.InvalidRow) -> str:
        odd.append(row)
        return "skip"

    with pa.OSFile(str(path)) as file:
        file.seek(dialect.first_byte)
        tables = [parse(file, dialect.width, set_aside)]
    by_width: dict[int, list[csv.InvalidRow]] = defaultdict(list)
    for row in odd:
        by_width[row.actual_columns].append(row)
    lines = [np.delete(np.arange(len(tables[0]) + len(odd), dtype=np.int32), [row.number - 1 for row in odd])]
    for width, rows in by_width.items():
        tables.append(parse(pa.BufferReader("".join(f"{row.text}\n" for row in rows).encode()), width, None))
        lines.append(np.array([row.number - 1 for row in rows], np.int32))
    whole = pa.concat_tables(tables).append_column("row", [np.concatenate(lines) + dialect.first_line])
    del tables  # so that each column is freed as it is converted
    table = whole.to_pandas(split_blocks=True, self_destruct=True, use_threads=False)
    return table.sort_values("row", ignore_index=True) if odd else table


def _parse(
    dialect: Dialect,
    types: dict[str, pa.DataType],
    source: pa.NativeFile,
    width: int,
    on_odd_row: Callable[[csv.InvalidRow], str] | None,
) -> pa.Table:
    names = {place: name for name, place in dialect.places.items()}
    return csv.read_csv(
        source,
        # One thread, because only then does Arrow know the line of an odd row.
        csv.ReadOptions(column_names=[names.get(place, str(place)) for place in range(width)], use_threads=False),
        csv.ParseOptions(delimiter=dialect.separator, ignore_empty_lines=False, invalid_row_handler=on_odd_row),
        csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            include_missing_columns=True,
            null_values=[""],
            decimal_point=dialect.decimal_mark,
        ),
    )


def _read_forgivingly(path: Path, dialect: Dialect, columns: Sequence[Column]) -> pd.DataFrame:
    """Where some cell is not a number: drop comments and repeated headers, and name whatever else there is."""
    try:
        cells = _read(path, dialect, columns, pa.string())
    except (pa.ArrowInvalid, UnicodeDecodeError) as error:
        raise not_utf8(path) from error
    table, problems = cells.copy(), []
    first = cells[min(dialect.places, key=dialect.places.__getitem__)].astype(object).fillna("").str.strip("\ufeff ")
    data = ~first.str.startswith("#") & ~first.isin(filter(None, dialect.header[:1]))
    for name in (column.name for column in columns if not column.text):
        text = cells[name].fillna("").str.strip()
        spelled = text if dialect.decimal_mark == "." else text.str.replace(".", "?").str.replace(",", ".")
        table[name] = pd.to_numeric(spelled, errors="coerce").astype(float)
        fix = f"write a plain number, with `{dialect.decimal_mark}` as the decimal mark, or remove the line."
        problems += problems_at(path, cells[data & table[name].isna() & (text != "")], [name], "Not a number", fix)
    refuse_if_any(sorted(problems, key=lambda problem: problem.row or 0), f"{path} cannot be read.")
    numbers = table[[column.name for column in columns if not column.text]]
    return table[data | numbers.notna().all(axis=1)].reset_index(drop=True)


def _stripped(text: pd.Series) -> pd.Categorical:
    """Works on the few distinct values, not on the rows. Drops the apostrophe that guards a spreadsheet."""
    values = text.cat.categories.astype(str).str.strip("\ufeff \t\xa0").str.replace(r"^'([=+\-@])", r"\1", regex=True)
    codes, distinct = pd.factorize(pd.Index([*values, ""]))
    return pd.Categorical.from_codes(codes.astype(np.int32)[text.cat.codes], distinct, validate=False)
