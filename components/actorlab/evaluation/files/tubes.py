"""Frame-mAP and video-mAP for JHMDB and UCF101-24.

The ground truth is the benchmark's pickle. Predictions are a CSV with frames counted from 1 and corners in pixels.
"""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError, raise_if_problems
from actorlab.data.geometry import MAX_COORDINATE
from actorlab.data.importers.ava import TRACK, VIDEO
from actorlab.data.importers.tubes import load_tubes
from actorlab.data.importing.video_index import canonical_name
from actorlab.data.reading.columns import CORNERS, Column
from actorlab.data.reading.text_table import normalize_class_ids, problems_at, read_table
from actorlab.data.tables import BOX
from actorlab.evaluation.matching import Boxes
from actorlab.evaluation.protocols import PROTOCOLS, match_frames, video_map

NUMBERS = ["frame", "score", *BOX]
COLUMNS = [VIDEO, Column("frame"), Column("class", ("label", "action"), text=True), Column("score"), *CORNERS, TRACK]

log = logging.getLogger(__name__)


def score(protocol: str, truth: Path, pred: Path, split: int = 1) -> dict[str, object]:
    """Score `pred` on the test videos of a split, by the protocol `jhmdb` or `video-map`."""
    content, split_of = load_tubes(truth, split)
    videos = [name for name, side in split_of.items() if side != "train"]
    true_rows, rows = content.boxes(videos), _read_predictions(pred, content.labels)
    if true_rows.empty or not (true_rows[["x1", "y1"]].to_numpy() <= true_rows[["x2", "y2"]].to_numpy()).all():
        raise UserError(f"The test set of split {split} in {truth} has no boxes, or some that are inverted or NaN.")
    number_of = {canonical_name(name): number for number, name in enumerate(videos)}
    for table in (true_rows, rows):
        table["video"] = table.video.map(
            {name: number_of.get(canonical_name(name), -1) for name in table.video.unique()}
        ).astype(int)
    if (outside := rows.video < 0).all():
        raise UserError(f"No prediction is on a test video of split {split}, such as {videos[0]}.")
    if outside.any():
        log.warning(
            "%d of %d predictions are on videos outside the test set of split %d.", outside.sum(), len(rows), split
        )
    rows = rows[~outside]
    if protocol == "video-map":
        if rows.track.isna().any():
            raise UserError(f"Video-mAP scores tubes, so each row of {pred} needs a `track` after its corners.")
        return video_map(true_rows, rows, content.labels)

    frames = pd.concat([true_rows, rows]).groupby(["video", "frame"]).ngroup().to_numpy()
    true_boxes, detections = (
        Boxes(numbers, table["class"].to_numpy(), table[BOX].to_numpy())
        for table, numbers in zip((true_rows, rows), np.split(frames, [len(true_rows)]), strict=True)
    )
    return (
        match_frames(true_boxes, detections, rows.score.to_numpy(), content.labels, PROTOCOLS["jhmdb"])
        .metrics()
        .as_json()
    )


def _read_predictions(path: Path, classes: list[str]) -> pd.DataFrame:
    """Read the CSV, in which a class is given by its name or by its index from 0."""
    rows, read_problems = read_table(path, COLUMNS)
    known = {str(number): number for number in range(len(classes))} | {name: n for n, name in enumerate(classes)}
    numbers = pd.Series(normalize_class_ids(rows["class"])).astype(str).map(known)
    broken = ~np.isfinite(rows[NUMBERS]).all(axis=1)
    misnumbered = ~broken & ((rows.frame < 1) | (rows.frame % 1 > 0))
    problems = [
        *problems_at(path, rows[broken], NUMBERS, "A value is missing or NaN", "give every column a value."),
        *problems_at(path, rows[numbers.isna()], ["class"], "Unknown class", "use the pickle's names, or ids from 0."),
        *problems_at(path, rows[misnumbered], ["frame"], "Not a frame number", "count whole frames from 1."),
    ]
    raise_if_problems(read_problems + problems, f"{path} cannot be scored.")
    if rows[BOX].max(axis=None) <= MAX_COORDINATE:
        raise UserError(f"The boxes in {path} look like fractions. This protocol takes them in pixels.")
    return rows.assign(video=rows.video.astype(str), **{"class": numbers.astype(int)})
