"""Another detector's boxes: FAIR's CSV, which repeats a box for each of its labels, or MMAction2's pickle."""

from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError
from actorlab.data.importers.ava_rows import SCORE, read_rows
from actorlab.data.reading.documents import parse_objects
from actorlab.data.reading.pickles import load_pickle
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.data.video_files import bare_name


def read_proposals(path: Path) -> tuple[pd.DataFrame, list[Problem]]:
    """`has_box` is false for a row that only says that a keyframe was looked at."""
    if path.suffix.lower() in (".pkl", ".pickle"):
        return _read_pickle(path), []
    rows, problems = read_rows(path, SCORE)
    rows = rows.drop_duplicates([*KEYFRAME, *BOX])
    return rows if rows.score.notna().any() else rows.assign(score=1.0), problems


def _read_pickle(path: Path) -> pd.DataFrame:
    videos, has_box, tables = [], [], [np.empty((0, 6))]
    for key, boxes in parse_objects(load_pickle(path), dict[str, object], path, "a pickle of proposals").items():
        video, _, seconds = key.rpartition(",")
        try:
            given = np.asarray(boxes, float)
            found = given if given.size else np.full((1, 5), np.nan)
            scores = [np.ones(len(found))] if found.shape[-1] == 4 else []
            tables.append(np.column_stack([np.full(len(found), float(seconds)), found, *scores]).reshape(len(found), 6))
        except (TypeError, ValueError, IndexError) as error:
            raise UserError(
                f"{path}: {key!r} should be `video,seconds`, with rows of x1, y1, x2, y2, score."
            ) from error
        videos += [bare_name(video)] * len(found)
        has_box += [bool(given.size)] * len(found)
    rows = pd.DataFrame(np.concatenate(tables), columns=["seconds", *BOX, "score"])
    return rows.assign(video=videos, has_box=np.array(has_box, bool))
