"""Validates a dataset's tables with Great Expectations, and reports each bad row with its cause and fix."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
import pyarrow as pa

from actorlab.core.errors import Problem
from actorlab.data.dataset import Dataset
from actorlab.data.geometry import MAX_COORDINATE, measure_boxes
from actorlab.data.splits import Split
from actorlab.data.tables import BOX, BOX_TABLES, KEYFRAME, NULLABLE, SCHEMAS, flatten_names, keyframe_indices
from actorlab.video.timeline import TIME_TOLERANCE

os.environ.setdefault("GX_ANALYTICS_ENABLED", "false")

import great_expectations as gx
import great_expectations.expectations as expect
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations.expectation import Expectation

# A validation takes 10 ms however small its column is, and an import checks most columns twice.
MAX_CACHED_ROWS = 1000
_passed: set[bytes] = set()  # each is a rule and a small column that passed it

AVA_START = 900  # AVA's labels begin at this second, where most tools cut its videos
OR_DROP = "or import with --drop-bad-boxes."


def find_schema_problems(dataset: Dataset) -> list[Problem]:
    """Find missing and mistyped columns. Call this first, because the other checks need the columns."""
    problems: list[Problem] = []
    for table, rows in dataset.tables().items():
        schema, fix = SCHEMAS[table], "write the table with that column, or import again."
        well_typed = [field.name for field in schema if field.name in rows and _has_type(rows[field.name], field.type)]
        rules = [_has_column(f.name, f"Column {f.name} is missing or does not hold {f.type}", fix) for f in schema]
        problems += _validate(table, rows[well_typed][:0], rules)
    return problems


def find_problems(dataset: Dataset, durations: Mapping[str, float], needs_people: bool = True) -> list[Problem]:
    """Find every bad row. `durations` has the length in seconds of each video that could be read."""
    problems = [*_check_videos(dataset), *_check_keyframes(dataset, durations)]
    for table in BOX_TABLES:
        if len(getattr(dataset, table)) or (table == "boxes" and needs_people):
            problems += _check_boxes(dataset, table)
    return [*problems, *_check_partial(dataset), *_check_actions(dataset)]


def find_split_problems(videos: pd.DataFrame, units: pd.Series) -> list[Problem]:
    """Find the groups that are in both training and validation, for a split that `assign_splits` made."""
    videos = videos[videos.split != "test"]
    rows = videos.assign(undivided=videos.groupby(units).split.transform("nunique") == 1)
    cause, fix = "A group is in both training and validation", "give each video one row and one group."
    return list(_validate("videos", rows, [_is_true("undivided", cause, fix, ["video", "group", "split"])]))


def _check_videos(dataset: Dataset) -> Iterator[Problem]:
    videos, shown = dataset.videos, ["video", "path", "split"]
    twice, keep_one = "The same {} is listed twice, so it may be in two splits", "keep one row for each video."
    rows = videos.assign(
        labelled=videos.labelled.isna().map({False: True}),
        smallest=videos[["width", "height", "fps"]].astype(float).min(axis=1),
        inside=~videos.path.astype(object).fillna("").str.contains(r"^/|(?:^|/)\.\.(?:/|$)"),
    )
    rules = [
        *_completeness_rules("videos"),
        _unique("video", twice.format("video"), keep_one, shown),
        _unique("path", twice.format("file"), keep_one, shown),
        _is_true("inside", "A file is outside the dataset", "give its path from the dataset's folder.", shown),
        _one_of("split", get_args(Split), "Unknown split", "use train, val, test or null.", shown),
        _between(
            "smallest",
            "A width, height or frame rate is not positive",
            "correct it in videos.parquet.",
            ["video", "width", "height", "fps"],
            min_value=1e-9,
        ),
    ]
    yield from _validate("videos", rows, rules)
    yield from _validate("videos", _explode(videos, "labelled"), [_known_class("labelled", dataset, ["video"])])


def _check_keyframes(dataset: Dataset, durations: Mapping[str, float]) -> Iterator[Problem]:
    keyframes, videos = dataset.keyframes, dataset.videos.drop_duplicates("video").set_index("video")
    limits = videos[["start", "end"]].astype(float).assign(duration=pd.Series(durations, dtype=float))
    start, end, duration = limits.reindex(keyframes.video).to_numpy().T
    rows = keyframes.assign(
        duration=duration,
        time_left=duration - keyframes.seconds,
        in_range=~((keyframes.seconds < start) | (keyframes.seconds > end)),
        single=~keyframes.duplicated(KEYFRAME, keep=False),
    )
    late_fix = "check that each video is the one that was labelled, and is not cut short."
    timed = rows.dropna(subset="time_left")
    if (timed.seconds - AVA_START).between(0, timed.duration).all():
        late_fix = f"the times fit videos cut at {AVA_START} s: import with --time-offset {AVA_START}."
    early, late = "A label is before the start of its video", "A label is past the end of its video"
    rules = [
        *_completeness_rules("keyframes"),
        _one_of("video", videos.index.dropna(), "Unknown video", "add it to videos.parquet.", KEYFRAME),
        _is_true("single", "A keyframe is listed twice", "keep one row for each.", KEYFRAME),
        _between("seconds", early, "check the labels' times, and --time-offset.", KEYFRAME, min_value=0),
        _between("time_left", late, late_fix, [*KEYFRAME, "duration"], min_value=-TIME_TOLERANCE),
        _is_true(
            "in_range",
            "A label is outside its video's time range",
            "widen `start` and `end` in videos.parquet.",
            KEYFRAME,
        ),
    ]
    return _validate("keyframes", rows, rules)


def _check_boxes(dataset: Dataset, table: str) -> Iterator[Problem]:
    boxes, shown = getattr(dataset, table), [*KEYFRAME, *BOX]
    rows = boxes.assign(
        **measure_boxes(boxes),
        listed=(keyframe_indices(dataset.keyframes, boxes) >= 0) | boxes[KEYFRAME].isna().any(axis=1),
    )
    rules = [
        *_completeness_rules(table),
        _between(
            "max_coordinate",
            "A box is not in fractions of the picture",
            "divide pixel corners by the picture's width and height, or use the video that was labelled.",
            shown,
            max_value=MAX_COORDINATE,
        ),
        _between(
            "min_side",
            "A box is empty or inverted",
            f"give corners with x1 < x2 and y1 < y2, {OR_DROP}",
            shown,
            min_value=0,
            strict_min=True,
        ),
        _is_true("in_picture", "A box is wholly outside the picture", f"check the video's size, {OR_DROP}", shown),
        _is_true("listed", "A box is not on a keyframe", "add its time to keyframes.parquet.", KEYFRAME),
    ]
    if table == "proposals":
        cause, fix = "A score is not between 0 and 1", "give the detector's confidence in that column."
        rules.append(_between("score", cause, fix, [*KEYFRAME, "score"], min_value=0, max_value=1))
    return _validate(table, rows, rules)


def _check_partial(dataset: Dataset) -> Iterator[Problem]:
    if len(dataset.partial):
        rows = _explode(dataset.partial, "labelled")
        yield from _validate("partial", rows, [_known_class("labelled", dataset, ["video"])])


def _check_actions(dataset: Dataset) -> Iterator[Problem]:
    boxes, videos, shown = dataset.boxes, dataset.videos.drop_duplicates("video"), [*KEYFRAME, "actions"]
    positions, names = flatten_names(boxes.actions)
    classes, known = names.set_categories(dataset.classes).codes, boxes.video.isin(videos.video).to_numpy()
    # Unknown videos, and unknown classes in the last column, are reported by other rules.
    allowed = np.ones((len(boxes), len(dataset.classes) + 1), bool)
    allowed[known, :-1] = replace(dataset, videos=videos).labelled_matrix(boxes[known])
    labelled = allowed[positions, classes]
    suspects = ~labelled | (classes < 0)
    rows = boxes.iloc[positions[suspects]].assign(actions=np.asarray(names[suspects]), labelled=labelled[suspects])
    cause = "An action is not among the classes labelled in its video"
    fix = "add it to that video's `labelled` list, and to its keyframe's in partial.parquet if it has one."
    rules = [_known_class("actions", dataset, KEYFRAME), _is_true("labelled", cause, fix, shown)]
    yield from _validate("boxes", rows, rules)

    if not dataset.manifest.multi_label:
        rows = boxes.assign(one=(np.bincount(positions, minlength=len(boxes)) == 1) | boxes.actions.isna())
        cause = "A person has no action or several, in a single-label dataset"
        fix = "give each one action, or set multi_label in dataset.json."
        yield from _validate("boxes", rows, [_is_true("one", cause, fix, shown)])


def _completeness_rules(table: str) -> list[_Rule]:
    """Forbid nulls and an empty table, which most other expectations let pass."""
    shown = KEYFRAME if table != "videos" else ["video"]
    return [_has_rows("A table is empty", "import some labels.")] + [
        _not_null(column, f"{column} is missing or NaN", "give it a value.", shown)
        for column in SCHEMAS[table].names
        if column not in NULLABLE
    ]


def _explode(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return a row for each name in a column of lists."""
    positions, names = flatten_names(rows[column])
    return rows[["video"]].iloc[positions].assign(**{column: np.asarray(names)})


def _known_class(column: str, dataset: Dataset, shown: list[str]) -> _Rule:
    return _one_of(column, dataset.classes or [""], "Unknown class", "use one from dataset.json.", [*shown, column])


def _has_type(column: pd.Series, kind: pa.DataType) -> bool:
    try:
        found = pa.array(column, from_pandas=True)
        found.cast(kind)
    except pa.ArrowException, TypeError:
        return bool(column.isna().all())
    is_text = [pa.types.is_string(type_) or pa.types.is_large_string(type_) for type_ in (found.type, kind)]
    return is_text[0] == is_text[1] or found.null_count == len(found)


class _Rule(NamedTuple):
    """An expectation, and what to tell the user when it fails."""

    expectation: Expectation
    cause: str
    fix: str
    shown: list[str]  # the columns to quote from a bad row; none for a rule about the whole table


def _has_column(column: str, cause: str, fix: str) -> _Rule:
    return _Rule(expect.ExpectColumnToExist(column=column), cause, fix, [])


def _has_rows(cause: str, fix: str) -> _Rule:
    return _Rule(expect.ExpectTableRowCountToBeBetween(min_value=1), cause, fix, [])


def _not_null(column: str, cause: str, fix: str, shown: list[str]) -> _Rule:
    return _Rule(expect.ExpectColumnValuesToNotBeNull(column=column), cause, fix, shown)


def _unique(column: str, cause: str, fix: str, shown: list[str]) -> _Rule:
    return _Rule(expect.ExpectColumnValuesToBeUnique(column=column), cause, fix, shown)


def _one_of(column: str, values: Iterable[object], cause: str, fix: str, shown: list[str]) -> _Rule:
    return _Rule(expect.ExpectColumnValuesToBeInSet(column=column, value_set=list(values)), cause, fix, shown)


def _is_true(column: str, cause: str, fix: str, shown: list[str]) -> _Rule:
    return _one_of(column, [True], cause, fix, shown)


def _between(column: str, cause: str, fix: str, shown: list[str], **bounds: Any) -> _Rule:
    return _Rule(expect.ExpectColumnValuesToBeBetween(column=column, **bounds), cause, fix, shown)


def _validate(table: str, rows: pd.DataFrame, rules: list[_Rule]) -> Iterator[Problem]:
    """Check rows against rules. The index of `rows` holds their numbers in the table, and may repeat.

    Rows that are being imported have the columns `file`, `row` and `place`, and are reported by those.
    """
    for rule in rules:
        # Great Expectations hashes and copies whatever it is given, so it gets the one column.
        column = rows.filter(items=[getattr(rule.expectation, "column", "")]).reset_index(drop=True)
        key = pickle.dumps((rule.cause, rule.expectation.dict(), column)) if len(column) <= MAX_CACHED_ROWS else None
        if key in _passed:
            continue
        batch = _batch_definition().get_batch({"dataframe": column})
        if batch.validate(rule.expectation, result_format="BOOLEAN_ONLY").success:
            _passed.update([key] if key else [])
            continue
        if not rule.shown:
            yield Problem(f"{table}.parquet", None, "the whole table", rule.cause, rule.fix)
            continue
        outcome = batch.validate(rule.expectation, result_format="COMPLETE")
        assert outcome.result, f"{rule.cause}: {outcome.exception_info}"
        yield from _row_problems(table, rows.iloc[outcome.result["unexpected_index_list"]], rule)


@cache
def _batch_definition() -> Any:
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("dataset").add_dataframe_asset("rows")
    return asset.add_batch_definition_whole_dataframe("all")


def _row_problems(table: str, bad: pd.DataFrame, rule: _Rule) -> Iterator[Problem]:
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
