"""Everything that a dataset must satisfy, as Great Expectations suites."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

os.environ.setdefault("GX_ANALYTICS_ENABLED", "false")

import great_expectations as gx
import great_expectations.expectations as expect
import pandas as pd
import pyarrow as pa
from great_expectations.data_context.types.base import ProgressBarsConfig
from great_expectations.expectations.expectation import Expectation

from actorlab.components.data.dataset import BOX, KEYFRAME, SCHEMAS, Dataset
from actorlab.components.data.splits import Split
from actorlab.components.errors import Problem
from actorlab.components.video.timeline import TOLERANCE

OPTIONAL_COLUMNS = {"group", "split", "track"}
# A box may reach past the picture's edge, but this far out it must be in pixels.
FURTHEST_REACH = 3
AVA_START = 900
RELABEL = "correct these labels and import them again."


class Rule(NamedTuple):
    expectation: Expectation
    cause: str
    fix: str
    shown: list[str]  # the columns to quote from a bad row


def find_schema_problems(dataset: Dataset) -> list[Problem]:
    """Missing and mistyped columns. The other checks make sense only without these."""
    problems: list[Problem] = []
    for table, schema in SCHEMAS.items():
        rows = getattr(dataset, table)
        sound = [field.name for field in schema if field.name in rows and _fits(rows[field.name], field.type)]
        rules = [
            Rule(
                expect.ExpectColumnToExist(column=field.name),
                f"Column {field.name} is missing or does not hold {field.type}",
                "write the table with that column, or import again.",
                [],
            )
            for field in schema
        ]
        problems += _validate(table, rows[sound], rules)
    return problems


def find_problems(dataset: Dataset, durations: Mapping[str, float]) -> list[Problem]:
    """Every bad row. `durations` has the length in seconds of each video that could be read."""
    return [
        *_check_videos(dataset),
        *_check_keyframes(dataset, durations),
        *_check_boxes(dataset),
        *_check_actions(dataset),
    ]


def find_split_problems(videos: pd.DataFrame, units: pd.Series) -> list[Problem]:
    """Groups that lie in both training and validation, for a split that we made."""
    ours = videos[videos.split != "test"]
    rows = ours.assign(sides=ours.groupby(units).split.transform("nunique"))
    rule = Rule(
        expect.ExpectColumnValuesToBeInSet(column="sides", value_set=[1]),
        "A group is in both training and validation",
        "give each video one row and one group.",
        ["video", "group", "split"],
    )
    return list(_validate("videos", rows, [rule]))


def note_divided_groups(dataset: Dataset) -> None:
    """An imported split is kept as it is, even where it puts a group on both sides."""
    sides = dataset.videos.groupby("group").split.nunique()
    if divided := sides.index[sides > 1].tolist():
        message = "The imported split divides %d groups, which flatters its scores: %s."
        logging.getLogger(__name__).warning(message, len(divided), ", ".join(divided))


def _check_videos(dataset: Dataset) -> Iterator[Problem]:
    videos = dataset.videos
    rules = [
        Rule(
            expect.ExpectColumnValuesToBeUnique(column=column),
            f"The same {noun} is listed twice, so it may be in two splits",
            "keep one row for each video.",
            ["video", "path", "split"],
        )
        for column, noun in (("video", "video"), ("path", "file"))
    ]
    rules += [
        _one_of("split", get_args(Split), "Unknown split", "use train, val, test or null.", ["video", "split"]),
        *(
            Rule(
                expect.ExpectColumnValuesToBeBetween(column=side, min_value=1),
                f"The {side} is not positive",
                "give the size of the labelled picture in pixels.",
                ["video", side],
            )
            for side in ("width", "height")
        ),
    ]
    yield from _validate("videos", videos, _completeness("videos") + rules)
    known = _known_class("labelled", dataset, ["video"])
    yield from _validate("videos", videos.explode("labelled"), [known])


def _check_keyframes(dataset: Dataset, durations: Mapping[str, float]) -> Iterator[Problem]:
    rows = dataset.keyframes.assign(duration=dataset.keyframes.video.map(durations).astype(float))
    rows["time_left"] = rows.duration - rows.seconds
    timed = rows.dropna(subset="time_left")
    late_fix = "check that each video is the one that was labelled, and is whole."
    if (timed.seconds - AVA_START).between(0, timed.duration).all():
        late_fix = f"the times fit videos cut at {AVA_START} s: import with --time-offset {AVA_START}."
    rules = [
        _one_of("video", dataset.videos.video.dropna(), "Unknown video", "add it to videos.parquet.", KEYFRAME),
        Rule(
            expect.ExpectCompoundColumnsToBeUnique(column_list=KEYFRAME),
            "A keyframe is listed twice",
            "keep one row for each.",
            KEYFRAME,
        ),
        Rule(
            expect.ExpectColumnValuesToBeBetween(column="seconds", min_value=0),
            "A label is before the start of its video",
            "import with a smaller --time-offset.",
            KEYFRAME,
        ),
        Rule(
            expect.ExpectColumnValuesToBeBetween(column="time_left", min_value=-TOLERANCE),
            "A label is past the end of its video",
            late_fix,
            [*KEYFRAME, "duration"],
        ),
    ]
    return _validate("keyframes", rows, _completeness("keyframes") + rules)


def _check_boxes(dataset: Dataset) -> Iterator[Problem]:
    boxes, shown = dataset.boxes, [*KEYFRAME, *BOX]
    reach = boxes[BOX].abs().max(axis=1)
    outside = (boxes.x1 >= 1) | (boxes.y1 >= 1) | (boxes.x2 <= 0) | (boxes.y2 <= 0)
    listed = pd.MultiIndex.from_frame(boxes[KEYFRAME]).isin(pd.MultiIndex.from_frame(dataset.keyframes[KEYFRAME]))
    rows = boxes.assign(
        reach=reach,
        extent=pd.concat([boxes.x2 - boxes.x1, boxes.y2 - boxes.y1], axis=1).min(axis=1),
        outside=outside & (reach <= FURTHEST_REACH),
        listed=listed | boxes[KEYFRAME].isna().any(axis=1),
        action_count=boxes.actions.map(len, na_action="ignore"),
    )
    rules = [
        Rule(
            expect.ExpectColumnValuesToBeBetween(column="reach", max_value=FURTHEST_REACH),
            "A box is not in fractions of the picture",
            "divide pixel corners by the picture's width and height.",
            shown,
        ),
        Rule(
            expect.ExpectColumnValuesToBeBetween(column="extent", min_value=0, strict_min=True),
            "A box is empty or inverted",
            "give the corners as x1 < x2 and y1 < y2, not as a width and height.",
            shown,
        ),
        _one_of("outside", [False], "A box is wholly outside the picture", RELABEL, shown),
        _one_of("listed", [True], "A box is not on a keyframe", "add its time to keyframes.parquet.", KEYFRAME),
    ]
    if not dataset.manifest.multi_label:
        cause = "A person has no action or several, in a single-label dataset"
        fix = "give each one action, or set multi_label in dataset.json."
        rules.append(_one_of("action_count", [1], cause, fix, [*KEYFRAME, "actions"]))
    return _validate("boxes", rows, _completeness("boxes") + rules)


def _check_actions(dataset: Dataset) -> Iterator[Problem]:
    rows = dataset.boxes[[*KEYFRAME, "actions"]].explode("actions")
    labelled = pd.MultiIndex.from_frame(dataset.videos[["video", "labelled"]].explode("labelled"))
    reported_elsewhere = ~rows.actions.isin(dataset.classes) | ~rows.video.isin(dataset.videos.video)
    rows["labelled"] = pd.MultiIndex.from_frame(rows[["video", "actions"]]).isin(labelled) | reported_elsewhere
    cause = "An action is not among the classes labelled in its video"
    fix = "add it to that video's `labelled` list."
    rules = [
        _known_class("actions", dataset, KEYFRAME),
        _one_of("labelled", [True], cause, fix, [*KEYFRAME, "actions"]),
    ]
    return _validate("boxes", rows, rules)


def _completeness(table: str) -> list[Rule]:
    """Most expectations pass on nulls and on an empty table, so both are ruled out by name."""
    has_rows = expect.ExpectTableRowCountToBeBetween(min_value=1)
    return [Rule(has_rows, "A table is empty", "import some labels.", [])] + [
        Rule(expect.ExpectColumnValuesToNotBeNull(column=column), f"{column} is missing", RELABEL, ["video"])
        for column in SCHEMAS[table].names
        if column not in OPTIONAL_COLUMNS
    ]


def _known_class(column: str, dataset: Dataset, shown: list[str]) -> Rule:
    return _one_of(column, dataset.classes, "Unknown class", "use a name from dataset.json.", [*shown, column])


def _one_of(column: str, values: object, cause: str, fix: str, shown: list[str]) -> Rule:
    allowed = pd.Series(values).tolist()
    return Rule(expect.ExpectColumnValuesToBeInSet(column=column, value_set=allowed), cause, fix, shown)


def _fits(column: pd.Series, kind: pa.DataType) -> bool:
    try:
        pa.array(column, kind, from_pandas=True)
    except (pa.ArrowException, TypeError):
        return bool(column.isna().all())
    return not (pa.types.is_list(kind) and pd.api.types.is_string_dtype(column) and len(column))


def _validate(table: str, rows: pd.DataFrame, rules: list[Rule]) -> Iterator[Problem]:
    """Run the rules. The index of `rows` holds their numbers in the table, and may repeat."""
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    batch = context.data_sources.pandas_default.read_dataframe(rows.reset_index(drop=True))
    for rule in rules:
        outcome = batch.validate(rule.expectation, result_format="COMPLETE")
        if outcome.success:
            continue
        assert outcome.result or not rule.shown, f"{rule.cause}: {outcome.exception_info}"
        if not rule.shown:
            yield Problem(f"{table}.parquet", None, "the whole table", rule.cause, rule.fix)
            continue
        bad = rows.iloc[outcome.result["unexpected_index_list"]]
        for number, *values in bad[rule.shown].itertuples():
            found = ", ".join(f"{name}={_quote(value)}" for name, value in zip(rule.shown, values, strict=True))
            yield Problem(f"{table}.parquet", int(number), found, rule.cause, rule.fix)


def _quote(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)
