"""Running rules with Great Expectations, and turning its results into problems that name rows."""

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


# JOINED: The rules for each table.

AVA_START = 900
OR_DROP = "or import with --drop-bad-boxes."


def find_schema_problems(dataset: Dataset) -> list[Problem]:
    """Missing and mistyped columns. The other checks make sense only without these."""
    problems: list[Problem] = []
    for table, rows in dataset.tables().items():
        schema, fix = SCHEMAS[table], "write the table with that column, or import again."
        sound = [field.name for field in schema if field.name in rows and _fits(rows[field.name], field.type)]
        rules = [has_column(f.name, f"Column {f.name} is missing or does not hold {f.type}", fix) for f in schema]
        problems += validate(table, rows[sound][:0], rules)
    return problems


def find_problems(dataset: Dataset, durations: Mapping[str, float], needs_people: bool = True) -> list[Problem]:
    """Every bad row. `durations` has the length in seconds of each video that could be read."""
    problems = [*_check_videos(dataset), *_check_keyframes(dataset, durations)]
    for table in BOX_TABLES:
        if len(getattr(dataset, table)) or (table == "boxes" and needs_people):
            problems += _check_boxes(dataset, table)
    return [*problems, *_check_partial(dataset), *_check_actions(dataset)]


def find_split_problems(videos: pd.DataFrame, units: pd.Series) -> list[Problem]:
    """Groups that lie in both training and validation, for a split that we made."""
    ours = videos[videos.split != "test"]
    rows = ours.assign(whole=ours.groupby(units).split.transform("nunique") == 1)
    cause, fix = "A group is in both training and validation", "give each video one row and one group."
    return list(validate("videos", rows, [holds("whole", cause, fix, ["video", "group", "split"])]))


def _check_videos(dataset: Dataset) -> Iterator[Problem]:
    videos, shown = dataset.videos, ["video", "path", "split"]
    twice, keep_one = "The same {} is listed twice, so it may be in two splits", "keep one row for each video."
    rows = videos.assign(
        labelled=videos.labelled.isna().map({False: True}),
        least=videos[["width", "height", "fps"]].astype(float).min(axis=1),
        inside=~videos.path.astype(object).fillna("").str.contains(r"^/|(?:^|/)\.\.(?:/|$)"),
    )
    rules = [
        *_completeness("videos"),
        unique("video", twice.format("video"), keep_one, shown),
        unique("path", twice.format("file"), keep_one, shown),
        holds("inside", "A file is outside the dataset", "give its path from the dataset's folder.", shown),
        one_of("split", get_args(Split), "Unknown split", "use train, val, test or null.", shown),
        between(
            "least",
            "A size or rate is not positive",
            "correct it.",
            ["video", "width", "height", "fps"],
            min_value=1e-9,
        ),
    ]
    yield from validate("videos", rows, rules)
    yield from validate("videos", _each_name(videos, "labelled"), [_known_class("labelled", dataset, ["video"])])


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
    late_fix = "check that each video is the one that was labelled, and is whole."
    timed = rows.dropna(subset="time_left")
    if (timed.seconds - AVA_START).between(0, timed.duration).all():
        late_fix = f"the times fit videos cut at {AVA_START} s: import with --time-offset {AVA_START}."
    early, late = "A label is before the start of its video", "A label is past the end of its video"
    rules = [
        *_completeness("keyframes"),
        one_of("video", videos.index.dropna(), "Unknown video", "add it to videos.parquet.", KEYFRAME),
        holds("single", "A keyframe is listed twice", "keep one row for each.", KEYFRAME),
        between("seconds", early, "check the labels' times, and --time-offset.", KEYFRAME, min_value=0),
        between("time_left", late, late_fix, [*KEYFRAME, "duration"], min_value=-TIME_TOLERANCE),
        holds("in_range", "A label is outside its video's range", "widen `start` and `end`.", KEYFRAME),
    ]
    return validate("keyframes", rows, rules)


def _check_boxes(dataset: Dataset, table: str) -> Iterator[Problem]:
    boxes, shown = getattr(dataset, table), [*KEYFRAME, *BOX]
    rows = boxes.assign(
        **measure_boxes(boxes),
        listed=(keyframe_indices(dataset.keyframes, boxes) >= 0) | boxes[KEYFRAME].isna().any(axis=1),
    )
    rules = [
        *_completeness(table),
        between(
            "max_coordinate",
            "A box is not in fractions of the picture",
            "divide pixel corners by the picture's width and height, or use the video that was labelled.",
            shown,
            max_value=MAX_COORDINATE,
        ),
        between(
            "min_side",
            "A box is empty or inverted",
            f"give corners with x1 < x2 and y1 < y2, {OR_DROP}",
            shown,
            min_value=0,
            strict_min=True,
        ),
        holds("in_picture", "A box is wholly outside the picture", f"check the video's size, {OR_DROP}", shown),
        holds("listed", "A box is not on a keyframe", "add its time to keyframes.parquet.", KEYFRAME),
    ]
    if table == "proposals":
        cause, fix = "A score is not between 0 and 1", "give the detector's confidence in that column."
        rules.append(between("score", cause, fix, [*KEYFRAME, "score"], min_value=0, max_value=1))
    return validate(table, rows, rules)


def _check_partial(dataset: Dataset) -> Iterator[Problem]:
    if len(dataset.partial):
        rows = _each_name(dataset.partial, "labelled")
        yield from validate("partial", rows, [_known_class("labelled", dataset, ["video"])])


def _check_actions(dataset: Dataset) -> Iterator[Problem]:
    boxes, videos, shown = dataset.boxes, dataset.videos.drop_duplicates("video"), [*KEYFRAME, "actions"]
    positions, names = flatten_names(boxes.actions)
    classes, known = names.set_categories(dataset.classes).codes, boxes.video.isin(videos.video).to_numpy()
    # Unknown videos, and unknown classes in the last column, are for other rules to report.
    allowed = np.ones((len(boxes), len(dataset.classes) + 1), bool)
    allowed[known, :-1] = replace(dataset, videos=videos).labelled_matrix(boxes[known])
    labelled = allowed[positions, classes]
    suspects = ~labelled | (classes < 0)
    rows = boxes.iloc[positions[suspects]].assign(actions=np.asarray(names[suspects]), labelled=labelled[suspects])
    cause = "An action is not among the classes labelled in its video"
    fix = "add it to that video's `labelled` list, and to its keyframe's in partial.parquet if it has one."
    rules = [_known_class("actions", dataset, KEYFRAME), holds("labelled", cause, fix, shown)]
    yield from validate("boxes", rows, rules)

    if not dataset.manifest.multi_label:
        rows = boxes.assign(one=(np.bincount(positions, minlength=len(boxes)) == 1) | boxes.actions.isna())
        cause = "A person has no action or several, in a single-label dataset"
        fix = "give each one action, or set multi_label in dataset.json."
        yield from validate("boxes", rows, [holds("one", cause, fix, shown)])


def _completeness(table: str) -> list[Rule]:
    """Most expectations pass on nulls and on an empty table, so both are ruled out by name."""
    shown = KEYFRAME if table != "videos" else ["video"]
    return [has_rows("A table is empty", "import some labels.")] + [
        not_null(column, f"{column} is missing or NaN", "give it a value.", shown)
        for column in SCHEMAS[table].names
        if column not in NULLABLE
    ]


def _each_name(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    positions, names = flatten_names(rows[column])
    return rows[["video"]].iloc[positions].assign(**{column: np.asarray(names)})


def _known_class(column: str, dataset: Dataset, shown: list[str]) -> Rule:
    return one_of(column, dataset.classes or [""], "Unknown class", "use one from dataset.json.", [*shown, column])


def _fits(column: pd.Series, kind: pa.DataType) -> bool:
    try:
        found = pa.array(column, from_pandas=True)
        found.cast(kind)
    except pa.ArrowException, TypeError:
        return bool(column.isna().all())
    is_text = [pa.types.is_string(one) or pa.types.is_large_string(one) for one in (found.type, kind)]
    return is_text[0] == is_text[1] or found.null_count == len(found)
