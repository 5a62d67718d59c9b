"""Imports VIA 3 projects, which have boxes at times in a video, or on images."""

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
from actorlab.data.importing.frames import locate_images
from actorlab.data.importing.joining import join_exports
from actorlab.data.importing.labels import BoxRecord, ParsedLabels, records_to_rows
from actorlab.data.importing.roles import (
    BOX_ATTRIBUTE,
    AttributeClasses,
    LabelOptions,
    choose_attributes,
    choose_roles,
    report_unused,
    report_unused_attributes,
)
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_json, read_text

HAS_ATTRIBUTES = True
CHECKBOX, RECTANGLE, IMAGE = 2, 2, 2  # VIA's codes for a type of attribute, of shape and of file
NO_LABEL = ""  # the label of a box whose kind no attribute gives

log = logging.getLogger(__name__)


class _Model(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Attribute(_Model):
    aname: str
    anchor_id: str = "XY1"
    type: int
    options: dict[str, str] = {}

    @property
    def is_of_boxes(self) -> bool:
        return self.anchor_id.endswith("XY1")


class _File(_Model):
    fname: str
    type: int


class _View(_Model):
    fid_list: tuple[str]


class _Region(_Model):
    vid: str
    z: list[float] = []
    xy: list[float] = []
    av: dict[str, str] = {}


class _Project(_Model):
    attribute: dict[str, _Attribute] = {}
    file: dict[str, _File]
    view: dict[str, _View]
    metadata: dict[str, _Region]


class _Box(NamedTuple):
    record: BoxRecord
    attributes: list[tuple[str, str]]  # (name, value)
    path: Path


def read(
    files: LabelFiles,
    video_index: VideoIndex,
    options: LabelOptions,
    stills: bool = False,
    first_frame: int | None = None,
) -> ParsedLabels:
    """Read one or more projects."""
    projects = {path: _parse(path) for path in files.find(".json")}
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
                    unused["shapes that are not rectangles" if region.xy else "labels that have no shape"] += 1
            except (KeyError, ValueError) as error:
                cause = "Unknown class, view or file" if isinstance(error, KeyError) else "A region cannot be read"
                problems.append(Problem(str(path), None, f"region {key}: {error}", cause, "correct it in VIA."))
    report_unused(unused)

    attributes = [one for project in projects.values() for one in project.attribute.values() if one.is_of_boxes]
    mapper = _AttributeMapper(attributes, drawn, options, files.source)
    drawn = [box for box in drawn if mapper.roles.keeps(mapper.label_of(box))]
    records = [mapper.record(box) for box in drawn]
    boxes = records_to_rows(records, "seconds").assign(file=[str(box.path) for box in drawn])
    if images == {True}:
        located = locate_images(
            [(box.record.video, files.enclosing_names(box.path)) for box in drawn], video_index, stills, first_frame
        )
        boxes = boxes.assign(video=located.video, seconds=located.seconds)
    else:
        video_index.open_by_frame(boxes.video.unique())
        # VIA stamps each box with the player's clock, which differs between boxes drawn on one frame.
        for video, seconds in boxes.groupby("video").seconds:
            if (info := video_index.opened.get(video)) and info.timeline:
                inside = seconds.between(0, info.duration)
                shown = np.where(inside, info.timeline.frame_at(seconds), -1 - np.arange(len(seconds)))
                boxes.loc[seconds.index, "seconds"] = seconds.groupby(shown).transform("min")
    classes = dict.fromkeys(mapper.classes)
    labels = ParsedLabels(boxes, classes=classes, exclusive=mapper.exclusive, problems=problems, signed_sizes=True)
    offered = {
        str(path): {word for one in project.attribute.values() for word in (one.aname, *one.options.values())}
        | {value for box in drawn if box.path == path for _, value in box.attributes}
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
    attributes = []
    for number, attribute in project.attribute.items():
        if attribute.is_of_boxes and (given := region.av.get(number, "")):
            values = (
                [attribute.options[one] for one in given.replace(",", " ").split()] if attribute.options else [given]
            )
            attributes += [(attribute.aname, value) for value in values]
    record = BoxRecord(_name(file), region.z[0] if region.z else 0.0, xywh_to_xyxy(*region.xy[1:]), f"region {key}")
    return _Box(record, attributes, path)


class _AttributeMapper:
    """Maps attributes to roles and actions. VIA has no labels, so an attribute that offers a person acts as one."""

    def __init__(self, attributes: list[_Attribute], boxes: list[_Box], options: LabelOptions, source: Path) -> None:
        values_of: dict[str, list[str]] = {one.aname: [] for one in attributes}
        offered = [(one.aname, value) for one in attributes for value in one.options.values()]
        for name, value in dict.fromkeys(offered + [pair for box in boxes for pair in box.attributes]):
            values_of[name].append(value)
        several = {one.aname for one in attributes if one.type == CHECKBOX}
        choices = [one.aname for one in attributes if one.options and not BOX_ATTRIBUTE.fullmatch(one.aname)]

        def names_a_kind(value: str) -> bool:
            return options.means_person(value) or value in (*options.people, *options.ignore)

        kinds = [name for name in values_of if name not in several and any(map(names_a_kind, values_of[name]))]
        self._kind = next(iter(kinds), None)
        named = choose_attributes(options, values_of, source)
        chosen = [name for name in dict.fromkeys(named if options.actions else choices + named) if name != self._kind]
        counts = dict.fromkeys(values_of.get(self._kind or "", []), 0) | Counter(map(self.label_of, boxes))
        counts.pop(NO_LABEL, None)
        roles = choose_roles(counts, options, source, are_actions=True if self._kind in named else None)
        self.roles = replace(roles, people=[*roles.people, NO_LABEL])
        report_unused_attributes(
            Counter(name for box in boxes for name, _ in box.attributes), [*chosen, self._kind or ""]
        )
        log.info("Read these attributes as actions: %s.", ", ".join(chosen) or "none")

        self._chosen, self._has_checkboxes = chosen, bool(several.intersection(chosen))
        self._attribute_classes = AttributeClasses({name: values_of[name] for name in chosen if values_of[name]})
        self.classes = list(dict.fromkeys(roles.classes + self._attribute_classes.classes))
        self.exclusive = len(chosen) + bool(roles.classes) == 1 and not self._has_checkboxes

    def label_of(self, box: _Box) -> str:
        return next((value for name, value in box.attributes if name == self._kind), NO_LABEL)

    def record(self, box: _Box) -> BoxRecord:
        """Return a box with its actions.

        Unticked checkboxes mean no, but a choice that was never made is unlabelled.
        """
        label, attributes = self.label_of(box), [pair for pair in box.attributes if pair[0] in self._chosen]
        actions = None if label == NO_LABEL else self.roles.actions_of(label)
        if attributes or self._has_checkboxes:
            actions = (actions or []) + self._attribute_classes.classes_of(attributes)
        return box.record._replace(actions=actions, ignore=label in self.roles.regions)
