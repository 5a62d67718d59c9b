"""Video-mAP, by the rules of ACT and MOC."""

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError
from actorlab.data.geometry import iou
from actorlab.data.tables import BOX
from actorlab.evaluation.average_precision import trapezoids
from actorlab.evaluation.matching import Pairs
from actorlab.evaluation.protocols import Protocol, Scores, judge_pairs

TUBE = ["video", "class", "track"]
COCO_THRESHOLDS = tuple(step / 100 for step in range(50, 100, 5))
RULES = Protocol(trapezoids, (0.2, *COCO_THRESHOLDS), second_choice=True)


def video_map(truth: pd.DataFrame, found: pd.DataFrame, classes: list[str]) -> dict[str, object]:
    """Rows have `TUBE`, a frame and corners in pixels; a found tube scores the mean of its rows.

    Two tubes overlap by their IoU in time, times their boxes' mean IoU on the frames that they share.
    """
    true_tubes, tubes = _tubes(truth.assign(score=0.0), "truth"), _tubes(found, "predictions")
    boxes, true_boxes = (
        rows.merge(ids[[*TUBE, "number"]], on=TUBE) for rows, ids in ((found, tubes), (truth, true_tubes))
    )
    both = boxes.merge(true_boxes, on=["video", "class", "frame"], suffixes=("", "_true"))
    corners = [both[[f"{name}{side}" for name in BOX]].to_numpy() + np.array([0, 0, 1, 1]) for side in ("", "_true")]
    shared = both.assign(iou=iou(*corners)).groupby(["number", "number_true"]).iou.agg(["sum", "size"]).reset_index()
    i, j = shared.number.to_numpy(int), shared.number_true.to_numpy(int)
    spans = tubes.frames.to_numpy()[i] + true_tubes.frames.to_numpy()[j] - shared["size"].to_numpy()
    groups = true_tubes.groupby(["video", "class"]).ngroup().to_numpy()[j]
    pairs = Pairs(i, j, groups, shared["sum"].to_numpy() / spans)

    scores = judge_pairs(pairs, true_tubes["class"].to_numpy(), tubes["class"].to_numpy(), classes, RULES).scores()

    def at(*thresholds: float) -> Scores:
        return Scores({threshold: scores.by_threshold[threshold] for threshold in thresholds}, scores.instances)

    map_at = {f"{threshold:g}": at(threshold).map for threshold in (0.2, 0.5, 0.75)}
    return at(0.5).as_json() | {"map_at": map_at | {"0.5:0.95": at(*COCO_THRESHOLDS).map}}


def _tubes(rows: pd.DataFrame, side: str) -> pd.DataFrame:
    """A row for each tube, numbered best first."""
    tubes = rows.groupby(TUBE, sort=False).agg(
        score=("score", "mean"), first=("frame", "min"), last=("frame", "max"), frames=("frame", "size")
    )
    broken = tubes[tubes["last"] - tubes["first"] + 1 != tubes.frames]
    if len(broken) or rows.duplicated([*TUBE, "frame"]).any():
        raise UserError(f"A tube in the {side} skips or repeats a frame. Give each unbroken run its own track.")
    return tubes.sort_values("score", ascending=False, kind="stable").reset_index().assign(number=range(len(tubes)))
