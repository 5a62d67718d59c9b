"""CVAT for video 1.1: the XML of a task, job or project, or its zip."""

import logging
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element

import numpy as np

from actorlab.components.data.importers.cvat_actions import Actions
from actorlab.components.data.importers.records import Corners, Record, glide, to_rows
from actorlab.components.data.labels import Labels, table_by_video
from actorlab.components.data.reading.documents import DOCUMENT_LIMIT, parse_xml, read_bytes, require_size
from actorlab.components.data.shelf import Shelf
from actorlab.components.data.video_files import bare_name
from actorlab.components.errors import Problem, UserError

SUBSETS = {"train": "train", "validation": "val", "val": "val", "test": "test"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    video: str
    frames: range  # of the video
    offset: int  # a project numbers frames on from its previous task
    size: tuple[int, int] | None
    split: str | None


def read(source: Path, shelf: Shelf, actions: Sequence[str] = (), ignore: Sequence[str] = ()) -> Labels:
    root = parse_xml(_unzip(source) if source.suffix.lower() == ".zip" else read_bytes(source), source)
    if root.tag != "annotations" or root.find("meta") is None or root.find("image") is not None:
        raise UserError(f"{source} is not CVAT's format for video. Export it as `CVAT for video 1.1`.")
    meaning, tasks = Actions(root, actions, ignore, source), _tasks(root, source)
    if meaning.objects:
        log.warning("Left out the tracks of %s, which are not people.", ", ".join(sorted(meaning.objects)))
    shelf.open_by_frame(task.video for task in tasks.values())
    problems = list(shelf.wrong_lengths({task.video: task.frames[-1] + 1 for task in tasks.values()}, whole=False))
    lengths = {name: len(footage.timeline.starts) for name, footage in shelf.footage.items() if footage.timeline}
    frames = {
        t.video: range(t.frames.start, min(t.frames.stop, lengths.get(t.video, 0)), t.frames.step)
        for t in tasks.values()
    }

    records: list[Record] = []
    for position, track in enumerate(root.iter("track")):
        if track.get("label") in meaning.objects:
            continue
        try:
            task = tasks[track.get("task_id", "") if len(tasks) > 1 else next(iter(tasks))]
            records += _track(track, int(track.get("id", position)), task, frames[task.video], meaning)
        except (KeyError, ValueError) as error:
            cause = "Unknown class or missing field" if isinstance(error, KeyError) else "A track cannot be read"
            found = f"track {track.get('id', position)}: {error}"
            problems.append(Problem(str(source), None, found, cause, "correct it in CVAT, and export again."))
    return Labels(
        to_rows(records, "frame"),
        keyframes=table_by_video({video: np.array(span, int) for video, span in frames.items()}, "frame"),
        classes=dict.fromkeys(meaning.classes),
        exclusive=meaning.exclusive,
        sizes={task.video: task.size for task in tasks.values() if task.size},
        splits={task.video: task.split for task in tasks.values() if task.split},
        interval=1,
        problems=problems,
    )


def _unzip(source: Path) -> bytes:
    """Only the XML is read, and nothing is written."""
    try:
        with zipfile.ZipFile(source) as archive:
            for name in archive.namelist():
                if re.search(r"^[/\\]|^\w:|(^|[/\\])\.\.([/\\]|$)", name):
                    raise UserError(f"{source} has an entry that escapes its folder: {name}. Export it again.")
            found = [one for one in archive.infolist() if PurePosixPath(one.filename).name == "annotations.xml"]
            if len(found) != 1:
                raise UserError(f"{source} should hold one annotations.xml, and has {len(found)}.")
            require_size(f"{source}/annotations.xml", DOCUMENT_LIMIT, found[0].file_size)
            return archive.read(found[0])
    except (zipfile.BadZipFile, zlib.error, RuntimeError, OSError) as error:
        raise UserError(f"Cannot read {source} as a zip: {error}") from error


def _tasks(root: Element, source: Path) -> dict[str, Task]:
    """By id. A job's export does not name its video, so the file's own name does."""
    tasks: dict[str, Task] = {}
    offsets: dict[str, int] = {}
    for element in root.findall("meta//task") or root.findall("meta/job"):
        subset = element.findtext("subset", "").strip()
        names = (element.findtext("source"), root.findtext("meta/source"), element.findtext("name"), source.stem)
        video = PurePosixPath(bare_name(next(name for name in names if name and name.strip()).strip())).name
        try:
            frames, offset = _frames(element), offsets.get(subset, 0)
            holder = element if element.find("original_size") is not None else root
            sides = [int(holder.findtext(f".//original_size/{side}", "0")) for side in ("width", "height")]
        except ValueError as error:
            raise UserError(f"{source}: the task for {video} has a bad size or frame range: {error}") from error
        if any(task.video == video for task in tasks.values()):
            raise UserError(f"Two tasks in {source} label a video called {video}. Export them one at a time.")
        size = (sides[0], sides[1]) if all(sides) else None
        tasks[element.findtext("id", video).strip()] = Task(video, frames, offset, size, SUBSETS.get(subset.lower()))
        offsets[subset] = offset + frames.start + frames.step * len(frames)
    if not tasks:
        raise UserError(f"{source} describes no task or job under <meta>.")
    return tasks


def _frames(task: Element) -> range:
    start, size = int(task.findtext("start_frame") or 0), int(task.findtext("size", ""))
    step = int((task.findtext("frame_filter") or "step=1").strip().removeprefix("step="))
    if not 0 < size < 2**31 or step < 1 or start < 0:
        raise ValueError(f"{size} frames from {start} at step {step}")
    return range(start, start + size * step, step)


def _track(track: Element, number: int, task: Task, frames: range, meaning: Actions) -> Iterator[Record]:
    """Exports list every frame. Where a file has only keyframes, boxes glide and attributes hold, as in CVAT."""
    label = track.get("label", "")
    if label not in meaning.labels:
        raise KeyError(label)
    if shapes := {shape.tag for shape in track} - {"box", "attribute"}:
        raise ValueError(f"it is drawn as {', '.join(sorted(shapes))}, and only boxes are read")
    boxes = sorted(((int(box.attrib["frame"]) - task.offset, box) for box in track.iter("box")), key=lambda p: p[0])
    sparse = any(b - a > frames.step for (a, box), (b, _) in pairwise(boxes) if box.get("outside") != "1")
    attributes: dict[str, str] = {}
    for (frame, box), (until, following) in pairwise([*boxes, (frames.stop if sparse else 0, None)]):
        assert box is not None
        attributes |= {one.get("name", ""): (one.text or "").strip() for one in box.iter("attribute")}
        if box.get("outside") == "1":
            continue
        if frame not in task.frames:
            raise ValueError(f"frame {frame} is not one of its task's frames")
        ignore, corners = label in meaning.regions, _corners(box)
        actions, goal = (
            None if ignore else meaning.of(label, attributes),
            corners if following is None else _corners(following),
        )
        place = f"track {number}, frame {frame + task.offset}"
        yield Record(task.video, frame, corners, place, actions, number, ignore)
        for between in range(frame + frames.step, min(until, frames.stop), frames.step):
            moved = glide(corners, goal, (between - frame) / (until - frame))
            yield Record(task.video, between, moved, place, actions, number, ignore)


def _corners(box: Element) -> Corners:
    """A box that was turned about its centre becomes the upright one around it."""
    x1, y1, x2, y2 = (float(box.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
    if not (angle := math.radians(float(box.get("rotation", 0)))):
        return x1, y1, x2, y2
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), x2 - x1, y2 - y1
    wider, taller = (width * cos + height * sin - width) / 2, (width * sin + height * cos - height) / 2
    return x1 - wider, y1 - taller, x2 + wider, y2 + taller
