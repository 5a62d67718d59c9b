"""CrowdHuman's odgt: a line of JSON for each image, with full-body boxes."""

from pathlib import Path

import pandas as pd
from pydantic import BaseModel, ConfigDict

from actorlab.components.data.importers.records import Record, corners_of, to_rows
from actorlab.components.data.labels import Labels
from actorlab.components.data.reading.documents import parse_json, read_text
from actorlab.components.data.shelf import Shelf
from actorlab.components.errors import Problem, UserError, refuse_if_any


class Line(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    ID: str


class _Extra(BaseModel):
    ignore: int = 0


class _TrueBox(BaseModel):
    tag: str
    fbox: tuple[float, float, float, float]
    extra: _Extra = _Extra()


class Truth(Line):
    gtboxes: list[_TrueBox]


def read_lines[Kind: Line](source: Path, kind: type[Kind]) -> dict[int, Kind]:
    """By line number."""
    lines, seen, problems = {}, set(), []
    for number, text in enumerate(read_text(source).split("\n"), 1):
        try:
            if text.strip():
                lines[number] = parse_json(text, kind, "it", "an image's record")
                if lines[number].ID in seen:
                    raise UserError(f"{lines[number].ID} has an earlier line")
                seen.add(lines[number].ID)
        except UserError as error:
            found, fix = " ".join(str(error).split()), "write one JSON object for each image, on one line."
            problems.append(Problem(str(source), number, found, "A line cannot be read", fix))
    refuse_if_any(problems, f"{source} is not a valid odgt file.")
    return lines


def true_boxes(lines: dict[int, Truth]) -> pd.DataFrame:
    records = [
        Record(line.ID, 0, corners_of(*box.fbox), f"box {n}", ignore=box.tag != "person" or bool(box.extra.ignore))
        for line in lines.values()
        for n, box in enumerate(line.gtboxes)
    ]
    return to_rows(records, "seconds").assign(row=[row for row, line in lines.items() for _ in line.gtboxes])


def read(source: Path, shelf: Shelf) -> Labels:
    lines = read_lines(source, Truth)
    images = [line.ID for line in lines.values()]
    shelf.open_stills(images)
    return Labels(true_boxes(lines), keyframes=pd.DataFrame({"video": images, "seconds": 0.0}))
