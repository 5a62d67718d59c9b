"""Columns whose cells are lists of class names, handled without a Python loop over the rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

NAMES = pa.list_(pa.string())


def flatten(lists: pd.Series) -> tuple[np.ndarray, pd.Categorical]:
    """Every name in the column, with the position of its row."""
    column = pa.array(lists, NAMES, from_pandas=True)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return pc.list_parent_indices(column).to_numpy(), column.flatten().dictionary_encode().to_pandas().array


def gather(rows: np.ndarray, classes: np.ndarray, names: Sequence[str], missing: np.ndarray) -> pd.Series:
    """The column in which each of `rows` has one of `classes`, once each and in order; null where `missing`."""
    rows, classes = np.divmod(np.sort(pd.unique(rows.astype(np.int64) * len(names) + classes)), max(1, len(names)))
    offsets = np.append(0, np.cumsum(np.bincount(rows, minlength=len(missing)))).astype(np.int32)
    column = pa.ListArray.from_arrays(offsets, pa.array(names, pa.string()).take(classes), mask=pa.array(missing))
    return pd.Series(column, dtype=pd.ArrowDtype(NAMES))


def from_multi_hot(matrix: np.ndarray, classes: Sequence[str], missing: np.ndarray | None = None) -> pd.Series:
    rows, numbers = np.nonzero(matrix)
    return gather(rows, numbers, classes, np.zeros(len(matrix), bool) if missing is None else missing)


def multi_hot(lists: pd.Series, classes: Sequence[str]) -> np.ndarray:
    """(rows, classes): which row has which. Other names are passed over."""
    rows, names = flatten(lists)
    numbers = names.set_categories(classes).codes
    matrix = np.zeros((len(lists), len(classes)), bool)
    matrix[rows[numbers >= 0], numbers[numbers >= 0]] = True
    return matrix
