"""Synthetic label and prediction files with the size and format of AVA's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from actorlab.data.tables import BOX

CLASSES, FIRST_SECOND, SECONDS = 60, 902, 785


def people(videos: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return random boxes, with an average of 1.87 people on each keyframe."""
    keyframes = np.repeat(np.arange(videos * SECONDS), 1 + rng.poisson(0.874, videos * SECONDS))
    corner = rng.uniform(0, 0.6, (len(keyframes), 2))
    table = pd.DataFrame(np.hstack([corner, corner + rng.uniform(0.1, 0.4, corner.shape)]).round(3), columns=BOX)
    table.insert(0, "video", pd.Categorical.from_codes(keyframes // SECONDS, [f"film-{n:06}" for n in range(videos)]))
    table.insert(1, "seconds", FIRST_SECOND + keyframes % SECONDS)
    return table


def labels(boxes: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Give each person an average of 2.2 actions, from a long-tailed distribution."""
    popularity = 1 / np.arange(1, CLASSES + 1)
    person = np.repeat(np.arange(len(boxes)), 1 + rng.poisson(1.36, len(boxes)))
    action = 1 + rng.choice(CLASSES, len(person), p=popularity / popularity.sum())
    return boxes.iloc[person].assign(action=action, person=person).drop_duplicates(["person", "action"])


def predictions(boxes: pd.DataFrame, truth: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Return a score for every class, on a jittered copy of each box."""
    jittered = boxes.copy()
    jittered[BOX] = (boxes[BOX] + rng.normal(0, 0.02, (len(boxes), 4)).clip(-0.045, 0.045)).round(3)
    logits = rng.normal(-3, 1.5, (len(boxes), CLASSES))
    logits[truth.person, truth.action - 1] += 3.5
    rows = jittered.iloc[np.repeat(np.arange(len(boxes)), CLASSES)]
    return rows.assign(
        action=np.tile(np.arange(CLASSES) + 1, len(boxes)), score=(1 / (1 + np.exp(-logits))).ravel().round(8)
    )


def write(table: pd.DataFrame, path: Path) -> Path:
    """Write a table as AVA's CSV."""
    rows = pa.Table.from_pandas(table, preserve_index=False)
    csv.write_csv(rows, path, csv.WriteOptions(include_header=False, quoting_style="none"))
    return path


def write_label_map(path: Path) -> Path:
    """Write the classes as AVA's label map."""
    path.write_text("".join(f'item {{\n  name: "action {n}"\n  id: {n}\n}}\n' for n in range(1, CLASSES + 1)))
    return path
