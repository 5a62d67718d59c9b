"""Columns whose cells are lists of class names, handled without a Python loop over the rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

NAMES = pa.list_(pa.string())


def flatten_names(lists: pd.Series) -> tuple[np.ndarray, pd.Categorical]:
    """Every name in the column, with the position of its row."""
    column = pa.array(lists, NAMES, from_pandas=True)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return pc.list_parent_indices(column).to_numpy(), column.flatten().dictionary_encode().to_pandas().array


def gather_names(rows: np.ndarray, classes: np.ndarray, names: Sequence[str], missing: np.ndarray) -> pd.Series:
    """The column in which each of `rows` has one of `classes`, once each and in order; null where `missing`."""
    rows, classes = np.divmod(np.sort(pd.unique(rows.astype(np.int64) * len(names) + classes)), max(1, len(names)))
    offsets = np.append(0, np.cumsum(np.bincount(rows, minlength=len(missing)))).astype(np.int32)
    column = pa.ListArray.from_arrays(offsets, pa.array(names, pa.string()).take(classes), mask=pa.array(missing))
    return pd.Series(column, dtype=pd.ArrowDtype(NAMES))


def from_multi_hot(matrix: np.ndarray, classes: Sequence[str], missing: np.ndarray | None = None) -> pd.Series:
    rows, numbers = np.nonzero(matrix)
    return gather_names(rows, numbers, classes, np.zeros(len(matrix), bool) if missing is None else missing)


def multi_hot(lists: pd.Series, classes: Sequence[str]) -> np.ndarray:
    """(rows, classes): which row has which. Other names are passed over."""
    rows, names = flatten_names(lists)
    numbers = names.set_categories(classes).codes
    matrix = np.zeros((len(lists), len(classes)), bool)
    matrix[rows[numbers >= 0], numbers[numbers >= 0]] = True
    return matrix


# JOINED: The columns of a dataset's tables.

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


def concat_rows(name: str, *parts: pd.DataFrame) -> pd.DataFrame:
    """The rows of all the parts, in the named table's types."""
    return to_frame(pa.concat_tables([to_table(name, part) for part in parts]))


def empty_table(name: str) -> pd.DataFrame:
    return to_frame(SCHEMAS[name].empty_table())


def keyframe_indices(keyframes: pd.DataFrame, rows: pd.DataFrame) -> pd.Series:
    """For each row, the position of its keyframe in `keyframes`, or -1."""
    numbered = keyframes[KEYFRAME].assign(number=range(len(keyframes))).drop_duplicates(KEYFRAME)
    return rows[KEYFRAME].merge(numbered, "left", KEYFRAME).number.fillna(-1).astype(int).set_axis(rows.index)


FORMULA_START = r"^(?=[=+\-@\t\r])"


def escape_formulas(names: pd.Series) -> pd.Series:
    """Puts an apostrophe in front of each name that needs one. Our own readers take it off again."""
    return names.astype(str).str.replace(FORMULA_START, "'", regex=True)
