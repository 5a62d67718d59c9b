"""Frame-mAP for ground truth and predictions in AVA's CSV format."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.geometry import MAX_COORDINATE
from actorlab.data.importers.ava import SCORE, TRACK, read_ava_rows, read_exclusions, used_actions
from actorlab.data.reading.label_maps import read_label_map
from actorlab.data.reading.text_table import problems_at
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.evaluation.matching import Boxes
from actorlab.evaluation.protocols import PROTOCOLS, FrameProtocol, match_frames

log = logging.getLogger(__name__)


def score(
    protocol: FrameProtocol, truth: Path, pred: Path, labels: Path | None = None, exclude: Path | None = None
) -> dict[str, object]:
    """Score `pred` as AVA's evaluator does. `labels` lists the classes to score, and `exclude` keyframes to skip."""
    true_rows, true_problems = read_ava_rows(truth, TRACK)
    rows, problems = read_ava_rows(pred, SCORE)
    inverted = true_rows[(true_rows.x1 > true_rows.x2) | (true_rows.y1 > true_rows.y2)]
    problems += problems_at(truth, inverted, BOX, "A true box is inverted", "give corners with x1 < x2 and y1 < y2.")
    problems += [*_in_pixels(truth, true_rows), *_in_pixels(pred, rows), *_missing_scores(pred, rows)]
    raise_if_problems([*true_problems, *problems], "The files cannot be scored.")

    # The evaluator sorts the truth by its person id, as if it were a score, and that decides ties in IoU.
    true_rows = true_rows.sort_values("track", ascending=False, kind="stable")
    classes, position = _classes(used_actions(true_rows), used_actions(rows), labels)
    videos = true_rows.video.cat.categories
    keyframes = pd.Index(pd.unique(_keys(true_rows, videos)))
    if exclude:
        keyframes = keyframes.difference(_keys(read_exclusions(exclude).astype({"video": "category"}), videos))

    def boxes(table: pd.DataFrame) -> Boxes:
        numbers = np.array([position.get(name, -1) for name in table.action.cat.categories], np.int32)
        frames = keyframes.get_indexer(_keys(table, videos)).astype(np.int32)
        return Boxes(frames, numbers[table.action.cat.codes], np.stack([table.pop(corner) for corner in BOX]).T)

    true_boxes, detections = boxes(true_rows), boxes(rows)
    true_boxes = true_boxes[(true_boxes.frames >= 0) & (true_boxes.classes >= 0)]
    if not len(true_boxes):
        raise UserError(f"{truth} has no box of a listed class on a keyframe that is scored.")
    _explain_unscored(detections, videos, rows.video.cat.categories)
    scores = rows.score.fillna(1.0).to_numpy()
    return match_frames(true_boxes, detections, scores, classes, PROTOCOLS[protocol]).metrics().as_json()


def _keys(rows: pd.DataFrame, videos: pd.Index) -> np.ndarray:
    """Return an integer for each row's video and time, to the microsecond. Unknown videos get negative ones."""
    numbers = videos.get_indexer(rows.video.cat.categories)[rows.video.cat.codes]
    return numbers * 2**42 + np.rint(rows.seconds.to_numpy() * 1e6).astype(np.int64)


def _explain_unscored(detections: Boxes, true_videos: pd.Index, videos: pd.Index) -> None:
    """Warn of predictions that AVA's evaluator skips silently, or raise where that can only be a mistake."""
    folded = set(true_videos.str.casefold())
    if near := [name for name in videos.difference(true_videos) if name.casefold() in folded]:
        raise UserError(f"The predictions spell some videos in another case than the truth does, such as {near[0]}.")
    unscored = np.count_nonzero(detections.frames < 0)
    if unscored and unscored == len(detections):
        raise UserError("No prediction is on a keyframe of the truth. Both must name videos and times alike.")
    x1, y1, x2, y2 = detections.corners.T
    for count, what in (
        (unscored, "are on keyframes that are not scored"),
        (np.count_nonzero(detections.classes < 0), "have a class that is not scored"),
        (np.count_nonzero((x1 >= x2) | (y1 >= y2)), "are empty or inverted; corners are x1, y1, x2, y2"),
    ):
        if count:
            log.warning("Skipped: %d of %d predictions %s.", count, len(detections), what)


def _classes(true: list[str], predicted: list[str], labels: Path | None) -> tuple[list[str], dict[str, int]]:
    """Return the scored classes, and the index of each id and name among them. Others are skipped, as in AVA."""
    ids = [{int(name) for name in used if name.isdecimal()} for used in (true, predicted)]
    if labels is None:
        if true and predicted and bool(ids[0]) != bool(ids[1]):
            raise UserError("One file gives class ids and the other names. Give the label map as --labels.")
        _refuse_other_numbering(ids[1], ids[0], "the truth")
        classes = list(dict.fromkeys(true + predicted))
        return classes, {name: number for number, name in enumerate(classes)}
    label_map = read_label_map(labels)
    if any(ids) and not label_map.numbered:
        raise UserError(f"{labels} has no ids, so they could count from 0 or from 1. Write its lines as `1: name`.")
    for used in ids:
        _refuse_other_numbering(used, set(label_map.names), str(labels))
    position = {name: number for number, name in enumerate(label_map.names.values())}
    return list(position), position | {str(number): position[name] for number, name in label_map.names.items()}


def _refuse_other_numbering(used: set[int], known: set[int], source: str) -> None:
    if not known or used <= known:
        return
    if (0 in used - known and max(known) not in used) or (0 in known - used and max(used) == max(known) + 1):
        raise UserError(
            f"A file has classes {min(used)} to {max(used)}, and {source} has {min(known)} to {max(known)}. Make both "
            "count from 0 or both from 1. If 0 is the background, remove its rows."
        )


def _in_pixels(path: Path, rows: pd.DataFrame) -> list[Problem]:
    far = (rows.x2.to_numpy() > MAX_COORDINATE) | (rows.y2.to_numpy() > MAX_COORDINATE)
    fix = "divide pixel corners by the picture's width and height."
    return problems_at(path, rows[far], BOX, "A box is not in fractions of the picture", fix) if far.any() else []


def _missing_scores(path: Path, rows: pd.DataFrame) -> list[Problem]:
    """Report rows with no score. In a file with no scores at all each row scores 1, as in AVA's evaluator."""
    lacking = rows.has_box.to_numpy() & ~np.isfinite(rows.score.to_numpy())
    if not lacking.any() or rows.score.isna().all():
        return []
    return problems_at(path, rows[lacking], [*KEYFRAME, "score"], "A score is missing", "give every row one.")
