"""Imports HiEve's labels, which have a folder for each video and a file of XML or JSON for each frame."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from xml.etree.ElementTree import Element

import pandas as pd
from pydantic import BaseModel, BeforeValidator

from actorlab.core.errors import Problem, UserError
from actorlab.data.importing.labels import BoxRecord, ParsedLabels, records_to_rows
from actorlab.data.importing.roles import LabelOptions, keep_people, report_unused
from actorlab.data.importing.video_index import VideoIndex
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_json, parse_objects, parse_xml, read_bytes, read_text

CLASSES = (
    *("walking-alone", "walking-together", "running-alone", "running-together", "riding", "sitting-talking"),
    *("sitting-alone", "queuing", "standing-alone", "gathering", "fighting", "fall-over"),
    *("walking-up-down-stairs", "crouching-bowing"),
)


class _Box(BaseModel):
    xmin: float
    ymin: float
    xmax: float
    ymax: float


class _Person(BaseModel):
    name: str = ""
    action: str | None = None
    difficult: str | int | None = None
    bndbox: _Box


class _Size(BaseModel):
    width: int
    height: int


class _Frame(BaseModel):
    size: _Size | None = None
    object: Annotated[list[_Person], BeforeValidator(lambda one: [one] if isinstance(one, dict) else one or [])] = []


class _File(BaseModel):
    annotation: _Frame


def read(files: LabelFiles, video_index: VideoIndex, options: LabelOptions) -> ParsedLabels:
    """Read the labels.

    Actions are labelled on one frame in twenty: those frames and the empty ones are the keyframes.
    """
    by_video: dict[str, list[Path]] = defaultdict(list)
    for path in files.find(".xml", ".json"):
        if path.stem.isdecimal() and path != files.source:
            by_video[files.enclosing_names(path)[1]].append(path)
    if not by_video:
        raise UserError(f"{files.source} should be a folder with files such as 000000.xml, or hold such folders.")
    video_index.open_by_frame(by_video)

    classes: dict[str, int | None] = {name: number for number, name in enumerate(CLASSES, 1)}
    classes |= {name: None for name in options.rename if name not in classes}
    records, origins, keyframes, sizes, problems, skipped = [], [], [], {}, [], 0
    for video, paths in by_video.items():
        for path in paths:
            frame = _parse(path)
            people = [_record(video, int(path.stem), person, classes) for person in frame.object]
            if frame.size:
                sizes[video] = frame.size.width, frame.size.height
            if people and all(person.actions is None for person in people):
                skipped += len(people)
                continue
            fix = f"use one of HiEve's {len(CLASSES)} names, or map it with --rename."
            for person in people:
                if person.actions and person.actions[0] not in classes:
                    problems.append(
                        Problem(str(path), None, f"{person.place}: {person.actions[0]}", "Unknown class", fix)
                    )
                else:
                    records.append(person)
                    origins.append(str(path))
            keyframes.append((video, int(path.stem), str(path)))
    boxes = records_to_rows(records, "frame").assign(file=origins)
    keyframe_rows = pd.DataFrame(keyframes, columns=["video", "frame", "file"])
    report_unused({"boxes on frames that have no actions": skipped})
    labels = ParsedLabels(
        boxes, keyframe_rows, classes, exclusive=True, sizes=sizes, problems=problems, signed_sizes=True
    )
    return keep_people(labels, options, files.source)


def _parse(path: Path) -> _Frame:
    content, kind = read_bytes(path), "a HiEve frame"
    if content.lstrip().startswith(b"{"):
        return parse_json(read_text(path), _File, path, kind).annotation
    root = parse_xml(content, path)
    return parse_objects({root.tag: _as_objects(root) or {}}, _File, path, kind).annotation


def _as_objects(element: Element, depth: int = 3) -> Any:
    """Convert XML to the structure that the JSON files have."""
    if not len(element) or not depth:
        return (element.text or "").strip() or None
    fields = {child.tag: _as_objects(child, depth - 1) for child in element if child.tag != "object"}
    return fields | {"object": [_as_objects(child, depth - 1) for child in element.findall("object")]}


def _record(video: str, frame: int, person: _Person, classes: Mapping[str, object]) -> BoxRecord:
    written = (person.action or "").strip()
    action = written if written in classes else re.sub(r"[\s_]+", "-", written.lower())
    number, box = re.search(r"\d{1,9}$", person.name), person.bndbox
    actions, track = None if action in ("", "none") else [action], int(number[0]) if number else None
    corners = box.xmin, box.ymin, box.xmax, box.ymax
    return BoxRecord(video, frame, corners, f"person {person.name}", actions, track, str(person.difficult) == "1")
