"""Tables of numbers as people save them, read at Arrow's speed."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from actorlab.core.errors import Problem, UserError
from actorlab.data.reading.arrow_rows import SURPLUS, read_cells
from actorlab.data.reading.dialect import COMMENT, Dialect, sniff
from actorlab.data.reading.documents import TABLE_LIMIT, require_size, require_utf8
from actorlab.data.reading.header import Column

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
