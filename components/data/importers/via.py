"""A VIA 3 project: boxes at moments of a video, or on images."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import numpy as np
from pydantic import BaseModel, ConfigDict

from actorlab.components.data.importers.attributes import Meanings, choose_attributes
from actorlab.components.data.importers.records import Record, corners_of, to_rows
from actorlab.components.data.labels import Labels
from actorlab.components.data.reading.documents import parse_json, read_text
from actorlab.components.data.shelf import Shelf
from actorlab.components.data.video_files import bare_name
from actorlab.components.errors import Problem, UserError

CHECKBOX, RECTANGLE, IMAGE = 2, 2, 2
NUMBERED_FRAME = re.compile(r"(.+)_(\d+)")

log = logging.getLogger(__name__)


class _Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Attribute(_Part):
    aname: str
    anchor_id: str = "XY1"
    type: int
    options: dict[str, str] = {}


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


def read(source: Path, shelf: Shelf, actions: Sequence[str] = (), stills: bool = False) -> Labels:
    project = parse_json(read_text(source), _Project, source, "a VIA 3 project")
    attributes = _action_attributes(project, actions, source)
    meanings = Meanings({one.aname: list(one.options.values()) for one in attributes.values()})
    images = {file.type == IMAGE for file in project.file.values()}
    if len(images) > 1:
        raise UserError(f"{source} mixes images and videos. Save them as two projects.")
    names = [_name(file) for file in project.file.values()]
    if len(set(names)) < len({file.fname for file in project.file.values()}):
        raise UserError(f"Two files in {source} have the same name, apart from their folders. Rename one.")
    frames = images == {True} and not stills and all(map(NUMBERED_FRAME.fullmatch, names))
    if frames and not shelf.fps:
        raise UserError(
            f"The images in {source} are named like frames of a video, as {names[0]} is. If they are, import with "
            "--fps and the rate that they were extracted at, counting from 1. If not, import with --stills."
        )

    records, problems = [], []
    for key, region in project.metadata.items():
        try:
            if region.xy:
                record = _record(key, region, project, shelf.fps if frames else None)
                records.append(record._replace(actions=_actions(region, attributes, meanings)))
        except (KeyError, ValueError) as error:
            cause = "Unknown class, view or file" if isinstance(error, KeyError) else "A region cannot be read"
            problems.append(Problem(str(source), None, f"region {key}: {error}", cause, "correct it in VIA."))
    if unplaced := sum(not region.xy for region in project.metadata.values()):
        log.warning("Left out %d labels that have no box, such as time segments.", unplaced)

    boxes = to_rows(records, "seconds")
    if images == {True} and not frames:
        shelf.open_stills(boxes.video.unique())
    else:
        shelf.open_by_frame(boxes.video.unique())
        # VIA stamps each box with the player's clock, which differs between boxes drawn on one frame.
        for video, seconds in boxes.groupby("video").seconds:
            if (footage := shelf.footage.get(video)) and footage.timeline:
                inside = seconds.between(0, footage.duration)
                shown = np.where(inside, footage.timeline.frame_at(seconds), -1 - np.arange(len(seconds)))
                boxes.loc[seconds.index, "seconds"] = seconds.groupby(shown).transform("min")
    exclusive = len(attributes) == 1 and all(one.type != CHECKBOX for one in attributes.values())
    return Labels(boxes, classes=dict.fromkeys(meanings.classes), exclusive=exclusive, problems=problems)


def _action_attributes(project: _Project, asked: Sequence[str], source: Path) -> dict[str, _Attribute]:
    """Those that the user names, or else every choice that is made for a box."""
    choices = {key: one for key, one in project.attribute.items() if one.options and one.anchor_id.endswith("XY1")}
    present = [one.aname for one in choices.values()]
    chosen = choose_attributes(asked, present, source) if asked else present
    log.info("Read these attributes as actions: %s.", ", ".join(chosen) or "none")
    return {key: one for key, one in choices.items() if one.aname in chosen}


def _name(file: _File) -> str:
    return PurePosixPath(bare_name(unquote(file.fname) if "://" in file.fname else file.fname)).name


def _record(key: str, region: _Region, project: _Project, fps: float | None) -> Record:
    file = project.file[project.view[region.vid].fid_list[0]]
    if len(region.xy) != 5 or region.xy[0] != RECTANGLE:
        raise ValueError("only rectangles are read")
    if len(region.z) != (file.type != IMAGE):
        raise ValueError("a box must be on one frame, not on a time segment")
    video, seconds = _name(file), region.z[0] if region.z else 0.0
    if fps and (numbered := NUMBERED_FRAME.fullmatch(video)):
        video, seconds = numbered[1], (int(numbered[2]) - 1) / fps
    return Record(video, seconds, corners_of(*region.xy[1:]), f"region {key}")


def _actions(region: _Region, attributes: dict[str, _Attribute], meanings: Meanings) -> list[str] | None:
    """Unticked checkboxes are an answer; a choice that was never made is not."""
    answers = [
        (attribute.aname, attribute.options[option])
        for key, attribute in attributes.items()
        for option in region.av.get(key, "").replace(",", " ").split()
    ]
    return meanings.of(answers) if answers or any(one.type == CHECKBOX for one in attributes.values()) else None
