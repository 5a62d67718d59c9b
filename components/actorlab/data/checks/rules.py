"""The rules for each table."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
import pyarrow as pa

from actorlab.core.errors import Problem
from actorlab.data.checks import expectations as rule
from actorlab.data.checks.expectations import Rule, validate
from actorlab.data.dataset import Dataset
from actorlab.data.geometry import FURTHEST_REACH, measure
from actorlab.data.name_lists import flatten
from actorlab.data.splits import Split
from actorlab.data.tables import BOX, BOX_TABLES, KEYFRAME, NULLABLE, SCHEMAS, keyframe_numbers
from actorlab.video.timeline import TOLERANCE

AVA_START = 900
OR_DROP = "or import with --drop-bad-boxes."


def find_schema_problems(dataset: Dataset) -> list[Problem]:
    """Missing and mistyped columns. The other checks make sense only without these."""
    problems: list[Problem] = []
    for table, rows in dataset.tables().items():
        schema, fix = SCHEMAS[table], "write the table with that column, or import again."
        sound = [field.name for field in schema if field.name in rows and _fits(rows[field.name], field.type)]
        rules = [rule.has_column(f.name, f"Column {f.name} is missing or does not hold {f.type}", fix) for f in schema]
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
    return list(validate("videos", rows, [rule.holds("whole", cause, fix, ["video", "group", "split"])]))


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
        rule.unique("video", twice.format("video"), keep_one, shown),
        rule.unique("path", twice.format("file"), keep_one, shown),
        rule.holds("inside", "A file is outside the dataset", "give its path from the dataset's folder.", shown),
        rule.one_of("split", get_args(Split), "Unknown split", "use train, val, test or null.", shown),
        rule.between(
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
        rule.one_of("video", videos.index.dropna(), "Unknown video", "add it to videos.parquet.", KEYFRAME),
        rule.holds("single", "A keyframe is listed twice", "keep one row for each.", KEYFRAME),
        rule.between("seconds", early, "check the labels' times, and --time-offset.", KEYFRAME, min_value=0),
        rule.between("time_left", late, late_fix, [*KEYFRAME, "duration"], min_value=-TOLERANCE),
        rule.holds("in_range", "A label is outside its video's range", "widen `start` and `end`.", KEYFRAME),
    ]
    return validate("keyframes", rows, rules)


def _check_boxes(dataset: Dataset, table: str) -> Iterator[Problem]:
    boxes, shown = getattr(dataset, table), [*KEYFRAME, *BOX]
    rows = boxes.assign(
        **measure(boxes),
        listed=(keyframe_numbers(dataset.keyframes, boxes) >= 0) | boxes[KEYFRAME].isna().any(axis=1),
    )
    rules = [
        *_completeness(table),
        rule.between(
            "reach",
            "A box is not in fractions of the picture",
            "divide pixel corners by the picture's width and height, or use the video that was labelled.",
            shown,
            max_value=FURTHEST_REACH,
        ),
        rule.between(
            "extent",
            "A box is empty or inverted",
            f"give corners with x1 < x2 and y1 < y2, {OR_DROP}",
            shown,
            min_value=0,
            strict_min=True,
        ),
        rule.holds("in_picture", "A box is wholly outside the picture", f"check the video's size, {OR_DROP}", shown),
        rule.holds("listed", "A box is not on a keyframe", "add its time to keyframes.parquet.", KEYFRAME),
    ]
    if table == "proposals":
        cause, fix = "A score is not between 0 and 1", "give the detector's confidence in that column."
        rules.append(rule.between("score", cause, fix, [*KEYFRAME, "score"], min_value=0, max_value=1))
    return validate(table, rows, rules)


def _check_partial(dataset: Dataset) -> Iterator[Problem]:
    if len(dataset.partial):
        rows = _each_name(dataset.partial, "labelled")
        yield from validate("partial", rows, [_known_class("labelled", dataset, ["video"])])


def _check_actions(dataset: Dataset) -> Iterator[Problem]:
    boxes, videos, shown = dataset.boxes, dataset.videos.drop_duplicates("video"), [*KEYFRAME, "actions"]
    positions, names = flatten(boxes.actions)
    classes, known = names.set_categories(dataset.classes).codes, boxes.video.isin(videos.video).to_numpy()
    # Unknown videos, and unknown classes in the last column, are for other rules to report.
    allowed = np.ones((len(boxes), len(dataset.classes) + 1), bool)
    allowed[known, :-1] = replace(dataset, videos=videos).labelled_matrix(boxes[known])
    labelled = allowed[positions, classes]
    suspects = ~labelled | (classes < 0)
    rows = boxes.iloc[positions[suspects]].assign(actions=np.asarray(names[suspects]), labelled=labelled[suspects])
    cause = "An action is not among the classes labelled in its video"
    fix = "add it to that video's `labelled` list, and to its keyframe's in partial.parquet if it has one."
    rules = [_known_class("actions", dataset, KEYFRAME), rule.holds("labelled", cause, fix, shown)]
    yield from validate("boxes", rows, rules)

    if not dataset.manifest.multi_label:
        rows = boxes.assign(one=(np.bincount(positions, minlength=len(boxes)) == 1) | boxes.actions.isna())
        cause = "A person has no action or several, in a single-label dataset"
        fix = "give each one action, or set multi_label in dataset.json."
        yield from validate("boxes", rows, [rule.holds("one", cause, fix, shown)])


def _completeness(table: str) -> list[Rule]:
    """Most expectations pass on nulls and on an empty table, so both are ruled out by name."""
    shown = KEYFRAME if table != "videos" else ["video"]
    return [rule.has_rows("A table is empty", "import some labels.")] + [
        rule.not_null(column, f"{column} is missing or NaN", "give it a value.", shown)
        for column in SCHEMAS[table].names
        if column not in NULLABLE
    ]


def _each_name(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    positions, names = flatten(rows[column])
    return rows[["video"]].iloc[positions].assign(**{column: np.asarray(names)})


def _known_class(column: str, dataset: Dataset, shown: list[str]) -> Rule:
    return rule.one_of(column, dataset.classes or [""], "Unknown class", "use one from dataset.json.", [*shown, column])


def _fits(column: pd.Series, kind: pa.DataType) -> bool:
    try:
        found = pa.array(column, from_pandas=True)
        found.cast(kind)
    except pa.ArrowException, TypeError:
        return bool(column.isna().all())
    is_text = [pa.types.is_string(one) or pa.types.is_large_string(one) for one in (found.type, kind)]
    return is_text[0] == is_text[1] or found.null_count == len(found)
