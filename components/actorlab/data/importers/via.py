"""A VIA 3 project: boxes at moments of a video, or on images."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
from pydantic import BaseModel, ConfigDict

from actorlab.core.errors import Problem, UserError
from actorlab.data.geometry import xywh_to_xyxy
from actorlab.data.importing.frames import place_images
from actorlab.data.importing.joining import join_exports
from actorlab.data.importing.labels import BoxRecord, ParsedLabels, records_to_rows
from actorlab.data.importing.roles import (
    ABOUT_THE_BOX,
    LabelOptions,
    Meanings,
    choose_attributes,
    choose_roles,
    report_attributes,
    report_unused,
)
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_json, read_text

CHECKBOX, RECTANGLE, IMAGE = 2, 2, 2
UNSAID = ""  # the label of a box that no attribute says the kind of

log = logging.getLogger(__name__)


class _Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Attribute(_Part):
    aname: str
    anchor_id: str = "XY1"
    type: int
    options: dict[str, str] = {}

    @property
    def is_of_boxes(self) -> bool:
        return self.anchor_id.endswith("XY1")


class _File(_Part):
    fname: str
    type: int


class _View(_Part):
    fid_list: tuple[str]


class _Region(_Part):
    vid: str
    z: list[float] = []
    xy: list[float] = []
    av: dict[str, str] = {}


class _Project(_Part):
    attribute: dict[str, _Attribute] = {}
    file: dict[str, _File]
    view: dict[str, _View]
    metadata: dict[str, _Region]


class _Box(NamedTuple):
    record: BoxRecord
    answers: list[tuple[str, str]]  # attributes and their values
    path: Path


def read(
    files: LabelFiles,
    video_index: VideoIndex,
    asked: LabelOptions,
    stills: bool = False,
    first_frame: int | None = None,
) -> ParsedLabels:
    projects = {path: _parse(path) for path in files.having(".json")}
    images = {file.type == IMAGE for project in projects.values() for file in project.file.values()}
    if len(images) > 1:
        raise UserError(f"{files.source} mixes images and videos. Save them as two projects, and import each.")

    drawn: list[_Box] = []
    problems = []
    unused: Counter[str] = Counter()
    for path, project in projects.items():
        for key, region in project.metadata.items():
            try:
                if region.xy and region.xy[0] == RECTANGLE:
                    drawn.append(_box(key, region, project, path))
                else:
                    unused["shapes that are not rectangles" if region.xy else "time segments and whole files"] += 1
            except (KeyError, ValueError) as error:
                cause = "Unknown class, view or file" if isinstance(error, KeyError) else "A region cannot be read"
                problems.append(Problem(str(path), None, f"region {key}: {error}", cause, "correct it in VIA."))
    report_unused(unused)

    attributes = [one for project in projects.values() for one in project.attribute.values() if one.is_of_boxes]
    meaning = _Actions(attributes, drawn, asked, files.source)
    drawn = [box for box in drawn if meaning.roles.keeps(meaning.label_of(box))]
    records = [meaning.record(box) for box in drawn]
    boxes = records_to_rows(records, "seconds").assign(file=[str(box.path) for box in drawn])
    if images == {True}:
        places = place_images(
            [(box.record.video, files.enclosing_names(box.path)) for box in drawn], video_index, stills, first_frame
        )
        boxes = boxes.assign(video=places.video, seconds=places.seconds)
    else:
        video_index.open_by_frame(boxes.video.unique())
        # VIA stamps each box with the player's clock, which differs between boxes drawn on one frame.
        for video, seconds in boxes.groupby("video").seconds:
            if (footage := video_index.footage.get(video)) and footage.timeline:
                inside = seconds.between(0, footage.duration)
                shown = np.where(inside, footage.timeline.frame_at(seconds), -1 - np.arange(len(seconds)))
                boxes.loc[seconds.index, "seconds"] = seconds.groupby(shown).transform("min")
    classes = dict.fromkeys(meaning.classes)
    labels = ParsedLabels(boxes, classes=classes, exclusive=meaning.exclusive, problems=problems, signed_sizes=True)
    offered = {
        str(path): {word for one in project.attribute.values() for word in (one.aname, *one.options.values())}
        | {value for box in drawn if box.path == path for _, value in box.answers}
        for path, project in projects.items()
    }
    return join_exports(labels, offered)


def _parse(source: Path) -> _Project:
    project = parse_json(read_text(source), _Project, source, "a VIA 3 project")
    if len(set(map(_name, project.file.values()))) < len({file.fname for file in project.file.values()}):
        raise UserError(f"Two files in {source} have the same name, apart from their folders. Rename one.")
    return project


def _name(file: _File) -> str:
    return PurePosixPath(canonical_name(unquote(file.fname) if "://" in file.fname else file.fname)).name


def _box(key: str, region: _Region, project: _Project, path: Path) -> _Box:
    file = project.file[project.view[region.vid].fid_list[0]]
    if len(region.xy) != 5:
        raise ValueError("a rectangle has four numbers")
    if len(region.z) != (file.type != IMAGE):
        raise ValueError("a box must be on one frame, not on a time segment")
    answers = []
    for number, attribute in project.attribute.items():
        if attribute.is_of_boxes and (given := region.av.get(number, "")):
            values = (
                [attribute.options[one] for one in given.replace(",", " ").split()] if attribute.options else [given]
            )
            answers += [(attribute.aname, value) for value in values]
    record = BoxRecord(_name(file), region.z[0] if region.z else 0.0, xywh_to_xyxy(*region.xy[1:]), f"region {key}")
    return _Box(record, answers, path)


class _Actions:
    """VIA has no labels, only attributes. One that offers a person among its choices says what a box is."""

    def __init__(self, attributes: list[_Attribute], boxes: list[_Box], asked: LabelOptions, source: Path) -> None:
        options: dict[str, list[str]] = {one.aname: [] for one in attributes}
        offered = [(one.aname, value) for one in attributes for value in one.options.values()]
        for name, value in dict.fromkeys(offered + [pair for box in boxes for pair in box.answers]):
            options[name].append(value)
        several = {one.aname for one in attributes if one.type == CHECKBOX}
        choices = [one.aname for one in attributes if one.options and not ABOUT_THE_BOX.fullmatch(one.aname)]

        def names_a_kind(value: str) -> bool:
            return asked.means_person(value) or value in (*asked.people, *asked.ignore)

        kinds = [name for name in options if name not in several and any(map(names_a_kind, options[name]))]
        self._kind = next(iter(kinds), None)
        named = choose_attributes(asked, options, source)
        chosen = [name for name in dict.fromkeys(named if asked.actions else choices + named) if name != self._kind]
        counts = dict.fromkeys(options.get(self._kind or "", []), 0) | Counter(map(self.label_of, boxes))
        counts.pop(UNSAID, None)
        roles = choose_roles(counts, asked, source, are_actions=True if self._kind in named else None)
        self.roles = replace(roles, people=[*roles.people, UNSAID])
        report_attributes(Counter(name for box in boxes for name, _ in box.answers), [*chosen, self._kind or ""])
        log.info("Read these attributes as actions: %s.", ", ".join(chosen) or "none")

        self._chosen, self._has_checkboxes = chosen, bool(several.intersection(chosen))
        self._meanings = Meanings({name: options[name] for name in chosen if options[name]})
        self.classes = list(dict.fromkeys(roles.classes + self._meanings.classes))
        self.exclusive = len(chosen) + bool(roles.classes) == 1 and not self._has_checkboxes

    def label_of(self, box: _Box) -> str:
        return next((value for name, value in box.answers if name == self._kind), UNSAID)

    def record(self, box: _Box) -> BoxRecord:
        """Unticked checkboxes are an answer; a choice that was never made is not."""
        label, answers = self.label_of(box), [pair for pair in box.answers if pair[0] in self._chosen]
        actions = None if label == UNSAID else self.roles.actions_of(label)
        if answers or self._has_checkboxes:
            actions = (actions or []) + self._meanings.of(answers)
        return box.record._replace(actions=actions, ignore=label in self.roles.regions)
