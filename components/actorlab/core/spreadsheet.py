"""Keeping users' names from running as formulas when a CSV file is opened in a spreadsheet."""

import pandas as pd

FORMULA_START = r"^(?=[=+\-@\t\r])"


def as_text(names: pd.Series) -> pd.Series:
    """Puts an apostrophe in front of each name that needs one. Our own readers take it off again."""
    return names.astype(str).str.replace(FORMULA_START, "'", regex=True)
