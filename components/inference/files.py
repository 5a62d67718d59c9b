"""Predictions as files."""

from typing import TextIO

import pandas as pd

from actorlab.components.spreadsheet import as_text


def append_csv(predictions: pd.DataFrame, file: TextIO) -> None:
    guarded = predictions.assign(video=as_text(predictions.video), action=as_text(predictions.action))
    guarded.to_csv(file, header=False, index=False, float_format="%.9g", lineterminator="\n")
