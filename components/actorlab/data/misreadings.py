"""Signs that a whole file was misread, although each of its rows could be right. The user is asked which is meant."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError
from actorlab.data.tables import BOX, KEYFRAME

OVERSHOOT = 0.05  # how far past the picture's edge a box that was drawn on it may reach
MOST_OUTSIDE = 0.2  # the share of boxes; tracking benchmarks follow a few people out of the picture
MOST_INVERTED = 0.25
RARE = 0.01
LARGEST_FRACTION = 2  # boxes that all end before this are not in pixels

log = logging.getLogger(__name__)


def refuse_other_layouts(boxes: pd.DataFrame, source: Path, advice: str) -> None:
    """Refuse boxes in fractions that are as sound as a point and a size as they are as corners, or often inverted.

    Dropping the inverted ones would keep all the others with the wrong corners.
    """
    point, size = boxes[BOX[:2]].to_numpy(float), boxes[BOX[2:]].to_numpy(float)
    inverted = np.count_nonzero((size <= point).any(axis=1))
    if not inverted:
        return
    fitting = max(
        ((size > 0) & (start >= -OVERSHOOT) & (start + size <= 1 + OVERSHOOT)).all(axis=1).sum()
        for start in (point, point - size / 2)
    )
    if fitting >= max(1, len(boxes) - inverted) or inverted > max(1, MOST_INVERTED * len(boxes)):
        raise UserError(
            f"Read as corners, {inverted} of the {len(boxes)} boxes in {source} are inverted. Their last two numbers "
            f"may be a width and a height, or all four may be in another order. {advice}"
        )


def refuse_corners(boxes: pd.DataFrame, source: Path, advice: str) -> None:
    """Refuse boxes in fractions that were read as a corner and a size, if the size looks like the opposite corner.

    Then every box is sound as two corners, and the supposed size either leaves the picture or grows with the position.
    """
    point, end = boxes[BOX[:2]].to_numpy(float), boxes[BOX[2:]].to_numpy(float)
    size = end - point
    if len(boxes) < 2 or not ((size > point) & (size <= 1 + OVERSHOOT)).all():
        return
    too_large = np.count_nonzero((end > 1 + OVERSHOOT).any(axis=1)) > max(1, MOST_OUTSIDE * len(boxes))
    moves = len(boxes) > 2 and np.ptp(point[:, 0]) > OVERSHOOT
    if too_large or (moves and np.std(size[:, 0] - point[:, 0]) < np.std(size[:, 0]) / 2):
        raise UserError(
            f"The last two numbers of each box in {source} look like its bottom right corner, and not like a width "
            f"and a height. {advice}"
        )


def refuse_uncentred(numbers: np.ndarray, source: Path, advice: str) -> None:
    """Refuse rows of cx, cy, w and h in fractions that often leave the picture, and never do in another layout."""
    point, size = np.hsplit(numbers.reshape(-1, 4), 2)
    outside = np.count_nonzero((np.abs(point - 0.5) + size / 2 > 0.5 + OVERSHOOT).any(axis=1))
    fit_otherwise = (size > point).all() or (point + size <= 1 + OVERSHOOT).all()
    if outside > max(1, MOST_OUTSIDE * len(point)) and fit_otherwise and (point >= 0).all():
        raise UserError(
            f"{outside} of the {len(point)} boxes in {source} leave the picture, so their first two numbers may be a "
            f"corner and not the centre. {advice} If they are so already, cut the boxes at the picture's edge."
        )


def refuse_fractions(boxes: pd.DataFrame, source: Path) -> None:
    """Refuse boxes that should be in pixels, if all of them would lie in the first pixel or two."""
    if len(boxes) and np.abs(boxes[BOX].to_numpy(float)).max() <= LARGEST_FRACTION:
        raise UserError(
            f"The boxes in {source} are fractions of the picture, but this format has them in pixels. Multiply them "
            "by the picture's width and height. Text files with a centre and a size can be imported as `yolo`."
        )


def refuse_other_sizes(boxes: pd.DataFrame, source: Path) -> None:
    """Refuse boxes that were in pixels of a picture of unstated size, if many lie beyond the right or bottom edge."""
    outside = ((boxes.x1 >= 1) | (boxes.y1 >= 1)).groupby(boxes.video).agg(["sum", "mean"])
    if len(wrong := outside.index[(outside["sum"] > 1) & (outside["mean"] > MOST_OUTSIDE)]):
        raise UserError(
            f"Many boxes in {source} lie outside the picture, in {', '.join(wrong[:5])}, so they may have been drawn "
            "on a larger copy. Give the size of the picture that was labelled, as in `--size 1920x1080`."
        )


def without_repeated_tracks(boxes: pd.DataFrame, problems: list[Problem]) -> pd.DataFrame:
    """One person has one box on a keyframe. A rare exception loses its id, and more are added to `problems`."""
    tracked = boxes[boxes.track.notna()]
    repeated = tracked[tracked.duplicated([*KEYFRAME, "track"], keep=False)]
    if repeated.empty:
        return boxes
    if len(repeated) <= RARE * len(tracked):
        log.warning("%d boxes share a person id with another on their keyframe, and lose that id.", len(repeated))
        return boxes.assign(track=boxes.track.mask(boxes.index.isin(repeated.index)))
    cause = "One person id has several boxes on a keyframe"
    fix = "correct the times, if these are different moments. If the ids mean nothing, import with --drop-person-ids."
    for box in repeated.reindex(columns=["file", "row", *KEYFRAME, "track"]).itertuples(index=False):
        found = f"person {box.track:.0f} of {box.video} at {box.seconds:g} s"
        problems.append(Problem(box.file, None if pd.isna(box.row) else int(box.row), found, cause, fix))
    return boxes
