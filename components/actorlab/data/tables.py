"""The schemas of a dataset's tables, and operations on their rows.

Columns that hold lists of class names stay in Arrow's memory, and are handled without a Python loop over the rows.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

NAMES = pa.list_(pa.string())

KEYFRAME = ["video", "seconds"]
BOX = ["x1", "y1", "x2", "y2"]

_TEXT, _FLOAT, _INT = pa.string(), pa.float64(), pa.int64()
_KEYFRAME_BOX = {"video": _TEXT, **dict.fromkeys(["seconds", *BOX], _FLOAT)}
SCHEMAS = {
    "videos": pa.schema(
        {
            "video": _TEXT,
            "path": _TEXT,  # relative to the dataset's folder
            "width": _INT,  # of the picture that was labelled, for protocols that count pixels
            "height": _INT,
            "fps": _FLOAT,  # of a folder of frames
            "start": _FLOAT,  # the part of the video that is used; null: all of it
            "end": _FLOAT,
            "group": _TEXT,  # null: a group of its own
            "split": _TEXT,  # null: `prepare` chooses it
            "labelled": NAMES,  # the classes that were looked for in this video
        }
    ),
    "keyframes": pa.schema({"video": _TEXT, "seconds": _FLOAT}),
    "boxes": pa.schema({**_KEYFRAME_BOX, "track": _INT, "actions": NAMES}),  # null actions: not labelled
    "ignored": pa.schema({**_KEYFRAME_BOX, "track": _INT}),
    "proposals": pa.schema({**_KEYFRAME_BOX, "score": _FLOAT}),
    # Keyframes on which only some of their video's classes were looked for.
    "partial": pa.schema({"video": _TEXT, "seconds": _FLOAT, "labelled": NAMES}),
    # The import that brought each video, and the classes that it had then. The validation split follows from these.
    "origins": pa.schema({"video": _TEXT, "import_number": _INT, "classes": NAMES}),
}
TABLES_SINCE_VERSION_2 = ("partial", "origins")
BOX_TABLES = ("boxes", "ignored", "proposals")
NULLABLE = {"fps", "start", "end", "group", "split", "track", "actions"}

FORMULA_START = r"^(?=[=+\-@\t\r])"  # a spreadsheet runs a cell that starts like this


def to_frame(table: pa.Table) -> pd.DataFrame:
    """Convert an Arrow table to pandas. Lists stay in Arrow, because as Python objects they are slow and large."""
    as_arrow = lambda kind: pd.ArrowDtype(kind) if pa.types.is_list(kind) else None  # noqa: E731
    return table.to_pandas(types_mapper=as_arrow, ignore_metadata=True)


def to_table(name: str, rows: pd.DataFrame) -> pa.Table:
    """Cast rows to the named table's schema. Extra columns are dropped, and absent nullable ones become null."""
    columns = [
        pa.nulls(len(rows), field.type)
        if not len(rows) or (field.name in NULLABLE and (field.name not in rows or rows[field.name].isna().all()))
        else pa.array(rows[field.name], from_pandas=True).cast(field.type)
        for field in SCHEMAS[name]
    ]
    return pa.table(columns, schema=SCHEMAS[name])


def concat_rows(name: str, *parts: pd.DataFrame) -> pd.DataFrame:
    """Concatenate the rows of several parts of the named table, in its schema."""
    return to_frame(pa.concat_tables([to_table(name, part) for part in parts]))


def empty_table(name: str) -> pd.DataFrame:
    """Return the named table with no rows."""
    return to_frame(SCHEMAS[name].empty_table())


def keyframe_indices(keyframes: pd.DataFrame, rows: pd.DataFrame) -> pd.Series:
    """Return the position in `keyframes` of each row's video and time, or -1 if it is not there."""
    numbered = keyframes[KEYFRAME].assign(number=range(len(keyframes))).drop_duplicates(KEYFRAME)
    return rows[KEYFRAME].merge(numbered, "left", KEYFRAME).number.fillna(-1).astype(int).set_axis(rows.index)


def flatten_names(lists: pd.Series) -> tuple[np.ndarray, pd.Categorical]:
    """Flatten a column of lists. Return the row position of each name, and the names."""
    column = pa.array(lists, NAMES, from_pandas=True)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return pc.list_parent_indices(column).to_numpy(), column.flatten().dictionary_encode().to_pandas().array


def gather_names(rows: np.ndarray, classes: np.ndarray, names: Sequence[str], missing: np.ndarray) -> pd.Series:
    """Build a column of lists, as the inverse of `flatten_names`.

    Row `rows[i]` gets `names[classes[i]]`. Each list is in the order of `names` and has no repeats. `missing` has an
    entry for each row of the result, and is true where that row is null.
    """
    rows, classes = np.divmod(np.sort(pd.unique(rows.astype(np.int64) * len(names) + classes)), max(1, len(names)))
    offsets = np.append(0, np.cumsum(np.bincount(rows, minlength=len(missing)))).astype(np.int32)
    column = pa.ListArray.from_arrays(offsets, pa.array(names, pa.string()).take(classes), mask=pa.array(missing))
    return pd.Series(column, dtype=pd.ArrowDtype(NAMES))


def multi_hot(lists: pd.Series, classes: Sequence[str]) -> np.ndarray:
    """Encode a column of lists as a boolean matrix (rows, classes). Names that are not in `classes` are skipped."""
    rows, names = flatten_names(lists)
    indices = names.set_categories(classes).codes
    matrix = np.zeros((len(lists), len(classes)), bool)
    matrix[rows[indices >= 0], indices[indices >= 0]] = True
    return matrix


def from_multi_hot(matrix: np.ndarray, classes: Sequence[str], missing: np.ndarray | None = None) -> pd.Series:
    """Decode a boolean matrix (rows, classes) as a column of lists, which is null where `missing` is true."""
    rows, indices = np.nonzero(matrix)
    return gather_names(rows, indices, classes, np.zeros(len(matrix), bool) if missing is None else missing)


def escape_formulas(names: pd.Series) -> pd.Series:
    """Put an apostrophe before each name that a spreadsheet would run as a formula. `read_table` removes it."""
    return names.astype(str).str.replace(FORMULA_START, "'", regex=True)
