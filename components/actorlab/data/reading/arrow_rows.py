"""Reading a table's rows with Arrow, whatever their widths, and keeping their line numbers."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from actorlab.data.reading.dialect import DOUBLED_RETURN, Dialect

SURPLUS = "surplus"  # the first cell past the known columns, in a table with no header


def read_cells(path: Path, dialect: Dialect, types: dict[str, pa.DataType]) -> pa.Table:
    """With `row`, the line of the file. Arrow reads rows of one width, so each other width is read apart."""
    odd: list[csv.InvalidRow] = []

    def set_aside(row: csv.InvalidRow) -> str:
        odd.append(row)
        return "skip"

    with pa.OSFile(str(path)) as file:
        file.seek(dialect.first_byte)
        source = (
            pa.BufferReader(_tidied(file.read(), dialect))
            if dialect.separator == " " or dialect.doubled_returns
            else file
        )
        tables = [_parse(source, dialect, types, dialect.width, set_aside)]
    by_width: dict[int, list[csv.InvalidRow]] = defaultdict(list)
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


def _tidied(content: bytes, dialect: Dialect) -> bytes:
    """Arrow would count a doubled return as two lines, and each of several spaces as a separator."""
    content = content.replace(DOUBLED_RETURN, b"\n")
    return re.sub(rb"(?m)(?:^|(?<=\r)) +| +(?= |\r|$)", b"", content) if dialect.separator == " " else content


def _parse(
    source: pa.NativeFile,
    dialect: Dialect,
    types: dict[str, pa.DataType],
    width: int,
    on_odd_row: Callable[[csv.InvalidRow], str] | None,
) -> pa.Table:
    names = {place: name for name, place in dialect.places.items()}
    if not dialect.header:
        names[len(names)] = SURPLUS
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
