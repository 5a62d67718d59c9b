"""The columns of a dataset's tables."""

import pandas as pd
import pyarrow as pa

from actorlab.data.name_lists import NAMES

KEYFRAME = ["video", "seconds"]
BOX = ["x1", "y1", "x2", "y2"]

_TEXT, _REAL, _WHOLE = pa.string(), pa.float64(), pa.int64()
_PLACED_BOX = {"video": _TEXT, **dict.fromkeys(["seconds", *BOX], _REAL)}
SCHEMAS = {
    "videos": pa.schema(
        {
            "video": _TEXT,
            "path": _TEXT,  # from the dataset's folder
            "width": _WHOLE,  # of the picture that was labelled, for protocols that count pixels
            "height": _WHOLE,
            "fps": _REAL,  # of a folder of frames
            "start": _REAL,  # the part of the video that is used; null: all of it
            "end": _REAL,
            "group": _TEXT,  # null: a group of its own
            "split": _TEXT,  # null: ours to choose
            "labelled": NAMES,  # the classes that were looked for in this video
        }
    ),
    "keyframes": pa.schema({"video": _TEXT, "seconds": _REAL}),
    "boxes": pa.schema({**_PLACED_BOX, "track": _WHOLE, "actions": NAMES}),  # null actions: not labelled
    "ignored": pa.schema({**_PLACED_BOX, "track": _WHOLE}),
    "proposals": pa.schema({**_PLACED_BOX, "score": _REAL}),
    # Keyframes on which only some of their video's classes were looked for.
    "partial": pa.schema({"video": _TEXT, "seconds": _REAL, "labelled": NAMES}),
    # The import that brought each video, and the classes that it had then. The validation split follows from these.
    "origins": pa.schema({"video": _TEXT, "import_number": _WHOLE, "classes": NAMES}),
}
SINCE_VERSION_2 = ("partial", "origins")
BOX_TABLES = ("boxes", "ignored", "proposals")
NULLABLE = {"fps", "start", "end", "group", "split", "track", "actions"}


def to_frame(table: pa.Table) -> pd.DataFrame:
    """Lists stay in Arrow's memory: as Python objects they would take most of the time and space."""
    as_arrow = lambda kind: pd.ArrowDtype(kind) if pa.types.is_list(kind) else None  # noqa: E731
    return table.to_pandas(types_mapper=as_arrow, ignore_metadata=True)


def to_table(name: str, rows: pd.DataFrame) -> pa.Table:
    """In the named table's types. Other columns are dropped, and absent ones that may be null are."""
    columns = [
        pa.nulls(len(rows), field.type)
        if not len(rows) or (field.name in NULLABLE and (field.name not in rows or rows[field.name].isna().all()))
        else pa.array(rows[field.name], from_pandas=True).cast(field.type)
        for field in SCHEMAS[name]
    ]
    return pa.table(columns, schema=SCHEMAS[name])


def stacked(name: str, *parts: pd.DataFrame) -> pd.DataFrame:
    """The rows of all the parts, in the named table's types."""
    return to_frame(pa.concat_tables([to_table(name, part) for part in parts]))


def empty(name: str) -> pd.DataFrame:
    return to_frame(SCHEMAS[name].empty_table())


def keyframe_numbers(keyframes: pd.DataFrame, rows: pd.DataFrame) -> pd.Series:
    """For each row, the position of its keyframe in `keyframes`, or -1."""
    numbered = keyframes[KEYFRAME].assign(number=range(len(keyframes))).drop_duplicates(KEYFRAME)
    return rows[KEYFRAME].merge(numbered, "left", KEYFRAME).number.fillna(-1).astype(int).set_axis(rows.index)
