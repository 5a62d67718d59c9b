"""Running rules with Great Expectations, and turning its results into problems that name rows."""

import os
import pickle
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

os.environ.setdefault("GX_ANALYTICS_ENABLED", "false")

import great_expectations as gx
import great_expectations.expectations as expect
import pandas as pd
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations.expectation import Expectation

from actorlab.core.errors import Problem

# A validation takes 10 ms however small its column is, and an import checks most columns twice.
SMALL = 1000
_passed: set[bytes] = set()  # the rules that small columns have passed, each with its column


class Rule(NamedTuple):
    expectation: Expectation
    cause: str
    fix: str
    shown: list[str]  # the columns to quote from a bad row; none for a rule about the whole table


def has_column(column: str, cause: str, fix: str) -> Rule:
    return Rule(expect.ExpectColumnToExist(column=column), cause, fix, [])


def has_rows(cause: str, fix: str) -> Rule:
    return Rule(expect.ExpectTableRowCountToBeBetween(min_value=1), cause, fix, [])


def not_null(column: str, cause: str, fix: str, shown: list[str]) -> Rule:
    return Rule(expect.ExpectColumnValuesToNotBeNull(column=column), cause, fix, shown)


def unique(column: str, cause: str, fix: str, shown: list[str]) -> Rule:
    return Rule(expect.ExpectColumnValuesToBeUnique(column=column), cause, fix, shown)


def one_of(column: str, values: Iterable[object], cause: str, fix: str, shown: list[str]) -> Rule:
    return Rule(expect.ExpectColumnValuesToBeInSet(column=column, value_set=list(values)), cause, fix, shown)


def holds(column: str, cause: str, fix: str, shown: list[str]) -> Rule:
    return one_of(column, [True], cause, fix, shown)


def between(column: str, cause: str, fix: str, shown: list[str], **bounds: Any) -> Rule:
    return Rule(expect.ExpectColumnValuesToBeBetween(column=column, **bounds), cause, fix, shown)


def validate(table: str, rows: pd.DataFrame, rules: list[Rule]) -> Iterator[Problem]:
    """The index of `rows` holds their numbers in the table, and may repeat.

    Rows that are being imported have the columns `file`, `row` and `place`, and are reported by those.
    """
    for rule in rules:
        # Great Expectations hashes and copies whatever it is given, so it gets the one column.
        column = rows.filter(items=[getattr(rule.expectation, "column", "")]).reset_index(drop=True)
        key = pickle.dumps((rule.cause, rule.expectation.dict(), column)) if len(column) <= SMALL else None
        if key in _passed:
            continue
        batch = _batches().get_batch({"dataframe": column})
        if batch.validate(rule.expectation, result_format="BOOLEAN_ONLY").success:
            _passed.update([key] if key else [])
            continue
        if not rule.shown:
            yield Problem(f"{table}.parquet", None, "the whole table", rule.cause, rule.fix)
            continue
        outcome = batch.validate(rule.expectation, result_format="COMPLETE")
        assert outcome.result, f"{rule.cause}: {outcome.exception_info}"
        yield from _problems(table, rows.iloc[outcome.result["unexpected_index_list"]], rule)


@cache
def _batches() -> Any:
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("dataset").add_dataframe_asset("rows")
    return asset.add_batch_definition_whole_dataframe("all")


def _problems(table: str, bad: pd.DataFrame, rule: Rule) -> Iterator[Problem]:
    origins = bad.reindex(columns=["file", "row", "place"])
    if "file" not in bad:
        origins = origins.assign(file=f"{table}.parquet", row=bad.index)
    quoted = bad[rule.shown].itertuples(index=False)
    for (file, row, place), values in zip(origins.itertuples(index=False), quoted, strict=True):
        cells = [f"{name}={_quote(value)}" for name, value in zip(rule.shown, values, strict=True)]
        found = ", ".join(cells if pd.isna(place) else [place, *cells])
        yield Problem(file, None if pd.isna(row) else int(row), found, rule.cause, rule.fix)


def _quote(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)
