"""COCO's instances: the person category, on still images."""

from pathlib import Path

import pandas as pd
from pydantic import BaseModel

from actorlab.components.data.importers.records import PERSON, Record, corners_of, to_rows
from actorlab.components.data.labels import Labels
from actorlab.components.data.reading.documents import parse_json, read_text
from actorlab.components.data.shelf import Shelf
from actorlab.components.data.video_files import bare_name
from actorlab.components.errors import Problem, UserError, refuse_if_any

Id = int | str


class Image(BaseModel):
    id: Id
    file_name: str = ""
    width: int = 0
    height: int = 0
    labelled: list[str] | None = None  # ours too


class Annotation(BaseModel):
    id: Id = "?"
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool = False
    ignore: bool = False
    # Not part of COCO: our own exports carry them.
    track_id: int | None = None
    actions: list[str] | None = None


class Category(BaseModel):
    id: Id
    name: str


class Instances(BaseModel):
    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category]
    actions: list[str] = []

    @property
    def person_ids(self) -> set[Id]:
        return {category.id for category in self.categories if PERSON.fullmatch(category.name.strip())}

    def people(self) -> list[Annotation]:
        wanted = self.person_ids
        return [annotation for annotation in self.annotations if annotation.category_id in wanted]


def load_instances(source: Path) -> Instances:
    content = parse_json(read_text(source), Instances, source, "a COCO file of instances")
    if not content.person_ids:
        raise UserError(f"{source} has no category called person, only {[one.name for one in content.categories]}.")
    images, categories = {image.id for image in content.images}, {category.id for category in content.categories}
    if len(images) < len(content.images):
        raise UserError(f"Two images in {source} have the same id.")
    problems = [
        Problem(str(source), None, f"annotation {one.id}: {value}", f"Unknown {what}", f"list it under `{listing}`.")
        for one in content.annotations
        for what, listing, value, known in (
            ("image", "images", one.image_id, images),
            ("class", "categories", one.category_id, categories),
        )
        if value not in known
    ]
    refuse_if_any(problems, f"{source} contradicts itself.")
    return content


def read(source: Path, shelf: Shelf) -> Labels:
    content = load_instances(source)
    name_of = {image.id: bare_name(image.file_name) for image in content.images}
    if len(set(name_of.values())) < len(name_of):
        raise UserError(f"Two images in {source} have the same file_name, apart from its extension.")
    shelf.open_stills(name_of.values())
    records = [
        Record(
            name_of[one.image_id],
            0,
            corners_of(*one.bbox),
            f"annotation {one.id}",
            one.actions,
            one.track_id,
            one.iscrowd or one.ignore,
        )
        for one in content.people()
    ]
    return Labels(
        to_rows(records, "seconds"),
        keyframes=pd.DataFrame({"video": list(name_of.values()), "seconds": 0.0}),
        classes=dict.fromkeys(content.actions),
        labelled={name_of[image.id]: image.labelled for image in content.images if image.labelled is not None},
        sizes={
            name_of[image.id]: (image.width, image.height) for image in content.images if image.width * image.height
        },
    )
