"""Predictions as files."""

from typing import TextIO

import pandas as pd

# What makes a spreadsheet run a cell as a formula.
FORMULA_START = r"^(?=[=+\-@\t\r])"


def append_csv(predictions: pd.DataFrame, file: TextIO) -> None:
    """A name that a spreadsheet would run gets an apostrophe in front."""
    names = {
        name: predictions[name].astype(object).replace(FORMULA_START, "'", regex=True) for name in ("video", "action")
    }
    predictions.assign(**names).to_csv(file, header=False, index=False, float_format="%.9g", lineterminator="\n")
