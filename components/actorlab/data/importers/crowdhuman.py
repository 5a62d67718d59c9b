"""Imports CrowdHuman's odgt format, which has a line of JSON for each image. The full-body boxes are read."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.geometry import xywh_to_xyxy
from actorlab.data.importing.frames import locate_stills
from actorlab.data.importing.labels import BoxRecord, ParsedLabels, records_to_rows
from actorlab.data.importing.roles import LabelOptions, choose_roles
from actorlab.data.importing.video_index import VideoIndex
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_json, read_text


class OdgtRecord(BaseModel):
    """A line of an odgt file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    ID: str


class _Extra(BaseModel):
    ignore: int = 0


class _Box(BaseModel):
    tag: str
    fbox: tuple[float, float, float, float]
    extra: _Extra = _Extra()


class OdgtAnnotations(OdgtRecord):
    """A line of an odgt file of ground truth."""

    gtboxes: list[_Box]


def read(files: LabelFiles, video_index: VideoIndex, options: LabelOptions) -> ParsedLabels:
    """Read one or more odgt files."""
    exports = {path: read_odgt(path, OdgtAnnotations) for path in files.find(".odgt")}
    lines = [line for export in exports.values() for line in export.values()]
    tagged = [box for line in lines for box in line.gtboxes]
    counts = Counter(box.tag for box in tagged)
    roles = choose_roles(counts, options, files.source, people=["person"], regions=["mask"])
    boxes = pd.concat(ground_truth_boxes(export).assign(file=str(path)) for path, export in exports.items()).assign(
        ignore=np.array([box.tag in roles.regions or bool(box.extra.ignore) for box in tagged], bool),
        actions=[roles.actions_of(box.tag) for box in tagged],
    )
    return ParsedLabels(
        boxes[np.array([roles.keeps(box.tag) for box in tagged], bool)],
        keyframes=locate_stills(dict.fromkeys(line.ID for line in lines), video_index),
        classes=dict.fromkeys(roles.classes),
        exclusive=True,
        signed_sizes=True,
    )


def read_odgt[Kind: OdgtRecord](source: Path, kind: type[Kind]) -> dict[int, Kind]:
    """Read an odgt file as records of the given kind, by line number."""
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
    raise_if_problems(problems, f"{source} is not a valid odgt file.")
    return lines


def ground_truth_boxes(lines: dict[int, OdgtAnnotations]) -> pd.DataFrame:
    """Return the boxes in pixels. As in the benchmark, all but the scored people are ignore regions."""
    records = [
        BoxRecord(line.ID, 0, xywh_to_xyxy(*box.fbox), f"box {n}", ignore=box.tag != "person" or bool(box.extra.ignore))
        for line in lines.values()
        for n, box in enumerate(line.gtboxes)
    ]
    return records_to_rows(records, "seconds").assign(row=[row for row, line in lines.items() for _ in line.gtboxes])
