"""COCO's AP for the person category, from pycocotools."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pydantic import BaseModel, FiniteFloat

from actorlab.components.data.importers.coco import Id, load_instances
from actorlab.components.data.reading.documents import parse_json, read_text
from actorlab.components.errors import Problem, UserError, refuse_if_any

FIGURES = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")


class _Result(BaseModel):
    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: FiniteFloat


def score(protocol: str, truth: Path, pred: Path) -> dict[str, object]:
    """A size with no true box has no figure."""
    content, results = load_instances(truth), parse_json(read_text(pred), list[_Result], pred, "a list of COCO results")
    people, person_ids, categories = content.people(), content.person_ids, {one.id for one in content.categories}
    ordered = sorted((image.id for image in content.images), key=lambda one: (isinstance(one, str), one))
    number_of = {image: number for number, image in enumerate(ordered)}
    problems = [
        Problem(
            str(pred),
            None,
            f"result {n}: image {one.image_id}, category {one.category_id}",
            "Unknown image or class",
            "use the truth's ids.",
        )
        for n, one in enumerate(results)
        if one.image_id not in number_of or one.category_id not in categories
    ]
    problems += [
        Problem(str(truth), None, f"annotation {one.id}", "A true box is inverted or NaN", "correct its bbox.")
        for one in people
        if not (one.bbox[2] >= 0 and one.bbox[3] >= 0 and sum(one.bbox) == sum(one.bbox))
    ]
    refuse_if_any(problems, "The files cannot be scored.")
    if all(one.iscrowd for one in people):
        raise UserError(f"{truth} has no people to find.")

    def indexed(boxes: list[dict[str, Any]]) -> COCO:
        """Renumbered, because pycocotools takes an id of 0 to mean no match."""
        coco = COCO()
        annotations = [
            box
            | {
                "id": n,
                "image_id": number_of[box["image_id"]],
                "category_id": 1,
                "bbox": list(box["bbox"]),
                "area": box.get("area") or box["bbox"][2] * box["bbox"][3],
            }
            for n, box in enumerate(boxes, 1)
        ]
        coco.dataset = {
            "images": [{"id": n} for n in number_of.values()],
            "categories": [{"id": 1}],
            "annotations": annotations,
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        found = [one.model_dump() for one in results if one.category_id in person_ids]
        evaluation = COCOeval(indexed([one.model_dump() for one in people]), indexed(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {name: float(value) for name, value in zip(FIGURES, evaluation.stats, strict=False) if value >= 0}
