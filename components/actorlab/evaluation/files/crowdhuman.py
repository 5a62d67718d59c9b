"""AP, log-average miss rate and Jaccard index for ground truth and detections in CrowdHuman's odgt format."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel, FiniteFloat, PositiveInt

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.geometry import xywh_to_xyxy
from actorlab.data.importers.crowdhuman import OdgtAnnotations, OdgtRecord, ground_truth_boxes, read_odgt
from actorlab.data.reading.text_table import problems_at
from actorlab.data.tables import BOX
from actorlab.evaluation.detections import crowdhuman_metrics
from actorlab.evaluation.matching import Boxes


class _Detection(BaseModel):
    box: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: FiniteFloat


class _Detections(OdgtRecord):
    width: PositiveInt
    height: PositiveInt
    dtboxes: list[_Detection]


def score(protocol: str, truth: Path, pred: Path) -> dict[str, object]:
    """Score `pred`, which needs a line for every image of `truth`."""
    lines, predicted = (
        read_odgt(truth, OdgtAnnotations),
        {line.ID: line for line in read_odgt(pred, _Detections).values()},
    )
    rows = ground_truth_boxes(lines)
    fix = "give each image a line, with empty dtboxes if nobody was found."
    problems = [
        Problem(str(pred), None, line.ID, "An image was never run", fix)
        for line in lines.values()
        if line.ID not in predicted
    ]
    broken = rows[~((rows.x1 <= rows.x2) & (rows.y1 <= rows.y2))]
    problems += problems_at(truth, broken, ["place", *BOX], "A true box is inverted or NaN", "correct its fbox.")
    raise_if_problems(problems, "The files cannot be scored.")
    if rows.ignore.all():
        raise UserError(f"{truth} has no people to find.")

    images = [predicted[line.ID] for line in lines.values()]
    limits = np.array([(image.width - 1, image.height - 1, image.width, image.height) for image in images])

    def clipped(frames: np.ndarray, corners: np.ndarray) -> Boxes:
        return Boxes(frames, np.zeros_like(frames), corners.reshape(-1, 4).clip(0, limits[frames]))

    regions = clipped(rows.video.map({image.ID: n for n, image in enumerate(images)}).to_numpy(), rows[BOX].to_numpy())
    detections = [one for image in images for one in image.dtboxes]
    frames = np.repeat(np.arange(len(images)), [len(image.dtboxes) for image in images])
    found = clipped(frames, np.array([xywh_to_xyxy(*one.box) for one in detections]))
    ignore, scores = rows.ignore.to_numpy(bool), np.array([one.score for one in detections])
    return {**crowdhuman_metrics(regions[~ignore], regions[ignore], found, scores, len(images))}
