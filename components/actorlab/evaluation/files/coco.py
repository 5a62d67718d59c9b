"""COCO's AP for the person category, from pycocotools."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pydantic import BaseModel, FiniteFloat

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.importers.coco import CocoFile, CocoId, load_coco_file
from actorlab.data.reading.documents import parse_json, read_text

METRICS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")


class _Result(BaseModel):
    image_id: CocoId
    category_id: CocoId
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: FiniteFloat


def score(protocol: str, truth: Path, pred: Path) -> dict[str, object]:
    """Score COCO results against COCO annotations. An object size with no true box gets no AP."""
    content, results = load_coco_file(truth), parse_json(read_text(pred), list[_Result], pred, "a list of COCO results")
    raise_if_problems(_problems(content, results, truth, pred), "The files cannot be scored.")
    people, person_ids = content.people(), content.person_ids
    if all(one.iscrowd for one in people):
        raise UserError(f"{truth} has no people to find.")
    images = sorted((image.id for image in content.images), key=lambda one: (isinstance(one, str), one))
    with redirect_stdout(io.StringIO()):
        found = [one for one in results if one.category_id in person_ids]
        evaluation = COCOeval(_indexed(people, images), _indexed(found, images), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {name: float(value) for name, value in zip(METRICS, evaluation.stats, strict=False) if value >= 0}


def _problems(content: CocoFile, results: list[_Result], truth: Path, pred: Path) -> Iterator[Problem]:
    images, categories = {one.id for one in content.images}, {one.id for one in content.categories}
    for number, result in enumerate(results):
        if result.image_id not in images or result.category_id not in categories:
            found = f"result {number}: image {result.image_id}, category {result.category_id}"
            yield Problem(str(pred), None, found, "Unknown image or class", "use the truth's ids.")
    for person in content.people():
        if min(person.bbox[2:]) < 0 or not math.isfinite(sum(person.bbox)):
            yield Problem(str(truth), None, f"annotation {person.id}", "A true box is inverted or NaN", "correct it.")


def _indexed(boxes: Sequence[BaseModel], images: list[CocoId]) -> COCO:
    """Build a COCO index with new ids from 1, because pycocotools takes an id of 0 to mean no match."""
    number_of = {image: number for number, image in enumerate(images)}
    annotations: list[dict[str, Any]] = []
    for box in map(dict, boxes):
        ids = {"id": len(annotations) + 1, "image_id": number_of[box["image_id"]], "category_id": 1}
        annotations.append(
            box | ids | {"bbox": list(box["bbox"]), "area": box.get("area") or math.prod(box["bbox"][2:])}
        )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": n} for n in range(len(images))],
        "categories": [{"id": 1}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
