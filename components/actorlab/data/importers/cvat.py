"""Imports the XML of CVAT tasks, jobs and projects, in the formats `CVAT for video 1.1` and `CVAT for images 1.1`."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd
from pydantic import AliasChoices, AliasPath, BaseModel, Field, NonNegativeInt

from actorlab.core.errors import Problem, UserError
from actorlab.data.geometry import Corners, bounding_box, interpolate_box, rotated_bounds, xywh_to_xyxy
from actorlab.data.importing.frames import CVAT_FRAME, attach_boxes, locate_images
from actorlab.data.importing.joining import join_exports
from actorlab.data.importing.labels import SPLIT_NAMES, BoxRecord, ParsedLabels, records_to_rows
from actorlab.data.importing.roles import (
    ACTION_ATTRIBUTE,
    OBJECT,
    UNSET,
    ActionMapper,
    AttributeValues,
    LabelOptions,
    report_unused,
)
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_json, parse_xml, read_bytes, read_text

HAS_ATTRIBUTES = True

Shapes = list[tuple[int, Element]]  # with their frames, in order
OLD_ATTRIBUTE_SYNTAX = re.compile(r"[@~](\w+)=([^:]+):(.*)", re.DOTALL)  # ~select=action:standing,walking

log = logging.getLogger(__name__)


def read(
    files: LabelFiles,
    video_index: VideoIndex,
    options: LabelOptions,
    stills: bool = False,
    first_frame: int | None = None,
) -> ParsedLabels:
    """Read one or more exports, with any backups or metadata that list their deleted frames."""
    names = {path.name.lower() for path in files.relative}
    if {"task.json", "annotations.json"} <= names and not any(name.endswith(".xml") for name in names):
        raise UserError(
            f"{files.source} is a backup, whose labels are not read. Export the task as `CVAT for video 1.1`, and "
            "import a folder with both zips, so that the backup says which frames were deleted."
        )
    roots = {path: parse_xml(read_bytes(path), path) for path in files.find(".xml")}
    tasks = [task for path, root in roots.items() for task in _parse_tasks(root, path)]
    kinds = {task.is_of_images or (stills and bool(task.images)) for task in tasks}
    if len(kinds) > 1:
        raise UserError(f"{files.source} has both tasks of images and tasks of videos. Import them separately.")
    mapper = _action_mapper(list(roots.values()), options, files.source)
    if kinds == {True}:
        labels = _read_images(tasks, mapper, files, video_index, stills, first_frame)
    else:
        named = [
            replace(one, video=one.video or video_index.infer_video_name(files.enclosing_names(one.path)))
            for one in tasks
        ]
        labels = _read_videos(_with_deleted_frames(named, files), mapper, video_index)
    classes, offered = dict.fromkeys(mapper.classes), {str(path): _vocabulary(root) for path, root in roots.items()}
    return join_exports(replace(labels, classes=classes, exclusive=mapper.exclusive, signed_sizes=True), offered)


@dataclass(frozen=True)
class _Task:
    """A task or a job, with the tracks or images that its export has for it."""

    path: Path
    meta: Element
    video: str  # empty if the export does not say
    frames: range  # of the video
    offset: int  # a project numbers frames on from its previous task
    size: tuple[int, int] | None
    split: str | None
    tracks: list[tuple[int, Element]]  # with their positions in the export
    images: list[Element]
    deleted: frozenset[int] = frozenset()  # frames of the video

    @property
    def is_of_images(self) -> bool:
        """Whether it labels images. A video's task may be exported as images too, which are named by their frames."""
        names = [image.get("name", "") for image in self.images]
        if self.meta.findtext("mode", "").strip() == "interpolation":
            names = list(map(canonical_name, names))  # otherwise, an extension shows that the task was given pictures
        return not all(map(CVAT_FRAME.fullmatch, names))


def _parse_tasks(root: Element, path: Path) -> list[_Task]:
    elements = root.findall("meta//task") or root.findall("meta/job")
    if root.tag != "annotations" or not elements:
        raise UserError(f"{path} describes no task or job. Export it as `CVAT for video 1.1` or `CVAT for images 1.1`.")
    ids = [element.findtext("id", "").strip() for element in elements]
    owned: dict[tuple[str, str], list[tuple[int, Element]]] = defaultdict(list)
    for tag in ("track", "image"):
        for position, child in enumerate(root.iterfind(tag)):
            if (owner := child.get("task_id") if len(ids) > 1 else ids[0]) not in ids:
                raise UserError(f"{path}: {tag} {child.get('id', position)} belongs to none of its tasks, {ids}.")
            owned[tag, owner or ""].append((position, child))

    tasks = []
    offsets: dict[str, int] = {}
    for task_id, element in zip(ids, elements, strict=True):
        subset = element.findtext("subset", "").strip()
        names = (element.findtext("source"), root.findtext("meta/source"), element.findtext("name"))
        video = next((PurePosixPath(canonical_name(name.strip())).name for name in names if name and name.strip()), "")
        try:
            frames, offset = _frame_range(element), offsets.get(subset, 0)
            holder = element if len(ids) > 1 or element.find("original_size") is not None else root
            sides = [int(holder.findtext(f".//original_size/{side}", "0")) for side in ("width", "height")]
        except ValueError as error:
            raise UserError(f"{path}: the {element.tag} {video} has a bad size or frame range: {error}") from error
        size, split = (sides[0], sides[1]) if all(sides) else None, SPLIT_NAMES.get(subset.lower())
        images = [image for _, image in owned["image", task_id]]
        tasks.append(_Task(path, element, video, frames, offset, size, split, owned["track", task_id], images))
        offsets[subset] = offset + frames.start + frames.step * len(frames)
    return tasks


def _frame_range(task: Element) -> range:
    start, size = int(task.findtext("start_frame") or 0), int(task.findtext("size", ""))
    step = int((task.findtext("frame_filter") or "").strip().removeprefix("step=") or 1)
    if not 0 < size < 2**31 or step < 1 or start < 0:
        raise ValueError(f"{size} frames from {start} at step {step}")
    return range(start, start + size * step, step)


def _check_no_duplicate_tasks(by_video: dict[str, list[_Task]]) -> None:
    """Raise if two tasks label the same frames, as they may be of two videos with one name. Jobs may overlap."""
    for video, parts in by_video.items():
        for a, b in combinations((task for task in parts if task.meta.tag == "task"), 2):
            different = a.meta.findtext("id") != b.meta.findtext("id") or a.path == b.path
            if different and a.frames.start <= b.frames[-1] and b.frames.start <= a.frames[-1]:
                raise UserError(
                    f"Two tasks, in {a.path} and {b.path}, label the same frames of a video called {video}. If it is "
                    "one video, export and import them one at a time. If not, give the videos different names."
                )


def _read_videos(tasks: list[_Task], mapper: ActionMapper, video_index: VideoIndex) -> ParsedLabels:
    by_video: dict[str, list[_Task]] = defaultdict(list)
    for task in tasks:
        by_video[task.video].append(task)
    _check_no_duplicate_tasks(by_video)
    video_index.open_by_frame(by_video)
    lengths = {video: max(task.frames[-1] for task in parts) + 1 for video, parts in by_video.items()}
    problems = list(video_index.length_problems(lengths, whole=False))

    boxes, keyframes = [], []
    unused: Counter[str] = Counter()
    for task in tasks:
        frames = range(task.frames.start, min(task.frames.stop, video_index.frame_count(task.video)), task.frames.step)
        collector = _BoxCollector(mapper, deleted=task.deleted)
        labelled = (_collect_frames if task.images else _collect_tracks)(task, frames, collector, problems)
        if len(labelled) and not collector.frames_with_people():
            log.warning(
                "Nobody is drawn on %d frames of %s, so they are imported as frames without people.",
                len(labelled),
                task.video,
            )
        boxes.append(records_to_rows(collector.records, "frame").assign(video=task.video, file=str(task.path)))
        keyframes.append(pd.DataFrame({"video": task.video, "frame": labelled, "file": str(task.path)}))
        unused += collector.unused
    report_unused(unused)
    return ParsedLabels(
        pd.concat(boxes, ignore_index=True),
        pd.concat(keyframes, ignore_index=True),
        sizes={task.video: task.size for task in tasks if task.size},
        splits={task.video: task.split for task in tasks if task.split},
        interval=1,
        problems=problems,
    )


def _read_images(
    tasks: list[_Task],
    mapper: ActionMapper,
    files: LabelFiles,
    video_index: VideoIndex,
    stills: bool,
    first_frame: int | None,
) -> ParsedLabels:
    images = [(task, image) for task in tasks for image in task.images]
    collector, sizes = _BoxCollector(mapper), []
    problems: list[Problem] = []
    for row, (task, image) in enumerate(images):
        _collect_image(image, row, task, collector, problems)
        sizes.append(
            tuple(int(text) if (text := image.get(side, "")).isdecimal() else 0 for side in ("width", "height"))
        )
    collector.drop_uncertain()
    report_unused(collector.unused)
    names = [(canonical_name(image.get("name", "")), files.enclosing_names(task.path)) for task, image in images]
    located = locate_images(names, video_index, stills, first_frame).assign(file=[str(task.path) for task, _ in images])
    boxes = records_to_rows(collector.records, "image").astype({"image": int})
    boxes["file"] = located.file.to_numpy()[boxes.image]
    return ParsedLabels(
        *attach_boxes(boxes, located.drop(index=collector.uncertain)),
        sizes={video: (w, h) for video, (w, h) in zip(located.video, sizes, strict=True) if w and h},
        splits={video: task.split for video, (task, _) in zip(located.video, images, strict=True) if task.split},
        problems=problems,
    )


def _collect_tracks(task: _Task, frames: range, collector: _BoxCollector, problems: list[Problem]) -> np.ndarray:
    """Collect a task's tracks, and return the frames that are labelled."""
    for position, track in task.tracks:
        with _collect_problems(problems, task.path, f"track {track.get('id', position)}"):
            shapes = [(int(shape.attrib["frame"]) - task.offset, shape) for shape in track if shape.tag != "attribute"]
            if out_of_range := [
                frame for frame, shape in shapes if frame not in task.frames and not _is_outside(shape)
            ]:
                raise ValueError(f"frame {out_of_range[0]} is not one of its task's frames")
            if shapes:
                shapes.sort(key=lambda pair: pair[0])
                collector.add_track(track, int(track.get("id", position)), shapes, frames, task.offset)
    return collector.keyframes(frames)


def _collect_frames(task: _Task, frames: range, collector: _BoxCollector, problems: list[Problem]) -> np.ndarray:
    """Collect a video that was exported as images, and return the labelled frames. Deleted ones are not exported."""
    numbers = [int(canonical_name(image.attrib["name"])[-6:]) - task.offset for image in task.images]
    for frame, image in zip(numbers, task.images, strict=True):
        _collect_image(image, frame, task, collector, problems)
    return np.intersect1d(collector.keyframes(frames), numbers)


def _collect_image(image: Element, frame: int, task: _Task, collector: _BoxCollector, problems: list[Problem]) -> None:
    place = f"image {image.get('name', '')}"
    for shape in image:
        with _collect_problems(problems, task.path, place):
            collector.add_shape(shape.get("label", "").strip(), shape, frame, place)


@contextmanager
def _collect_problems(problems: list[Problem], path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError) as error:
        cause = "Unknown class or missing field" if isinstance(error, KeyError) else "A shape cannot be read"
        problems.append(Problem(str(path), None, f"{place}: {error}", cause, "correct it in CVAT, and export again."))


@dataclass
class _BoxCollector:
    """Collects the boxes of one video or list of images, and works out which frames were labelled.

    The records have only a frame, and get their video later.
    """

    mapper: ActionMapper
    records: list[BoxRecord] = field(default_factory=list)
    unused: Counter[str] = field(default_factory=Counter)
    uncertain: set[int] = field(default_factory=set)  # frames with something unread that may be a person
    listed: set[int] = field(default_factory=set)  # frames that any track has a shape on
    skipped: set[int] = field(default_factory=set)  # frames that a track leaves out, though it lists all its others
    deleted: frozenset[int] = frozenset()  # frames that CVAT says were deleted
    open_ends: set[int] = field(default_factory=set)  # the last frames of tracks that stop while being interpolated

    def add_shape(self, label: str, shape: Element, frame: int, place: str) -> None:
        """Add a shape on one frame. A person who is not drawn as a box becomes an ignore region."""
        roles = self.mapper.roles
        if shape.tag == "box":
            if roles.keeps(label):
                actions = self.mapper.actions_of(label, _attributes_of(shape).items())
                self.records.append(BoxRecord("", frame, _corners(shape), place, actions, None, label in roles.regions))
            return
        self.unused[f"{shape.tag} shapes labelled {label}" if shape.tag != "tag" else f"tags labelled {label}"] += 1
        if label in roles.people or (shape.tag in ("skeleton", "points", "tag") and not OBJECT.fullmatch(label)):
            self.uncertain.add(frame)
        if roles.keeps(label) and shape.tag != "skeleton" and (corners := _outline(shape)):
            self.records.append(BoxRecord("", frame, corners, place, ignore=True))

    def add_track(self, track: Element, number: int, shapes: Shapes, frames: range, offset: int) -> None:
        """Add a track. If it lists only its keyframes, boxes are interpolated and attributes keep their values."""
        label, step = track.get("label", "").strip(), frames.step
        visible = [(frame, shape) for frame, shape in shapes if not _is_outside(shape)]
        gaps = [(a, b) for (a, shape), (b, _) in pairwise(shapes) if b - a > step and not _is_outside(shape)]
        steps = [
            b - a for (a, first), (b, second) in pairwise(shapes) if not (_is_outside(first) or _is_outside(second))
        ]
        complete = steps.count(step) > len(steps) / 2 or any(shape.get("keyframe") == "0" for _, shape in shapes)
        self.listed.update(frame for frame, _ in shapes)
        if shapes[-1][1].get("keyframe") == "0" and not _is_outside(shapes[-1][1]):
            self.open_ends.add(shapes[-1][0])
        if complete:
            self.skipped.update(frame for a, b in gaps for frame in range(a + step, min(b, frames.stop), step))

        # CVAT exports a box that was drawn on one frame as a track too.
        if (len(visible) == 1 and not gaps) or any(shape.tag != "box" for _, shape in shapes):
            for frame, shape in visible:
                shape.extend(track.findall("attribute"))
                self.add_shape(label, shape, frame, f"track {number}, frame {frame + offset}")
        elif self.mapper.roles.keeps(label):
            end = frames.stop if gaps and not complete else 0
            self.records += self._track_records(
                track, number, [*shapes, (end, shapes[-1][1])], frames, offset, complete
            )

    def keyframes(self, frames: range) -> np.ndarray:
        """Return the labelled frames of a video. Those that every track leaves out were deleted from the task."""
        deleted = (self.skipped - self.listed) | self.deleted
        # CVAT writes an open track up to the task's last frame, unless the last frames were deleted.
        if (last := max(self.listed, default=0)) in self.open_ends:
            deleted |= set(range(last + frames.step, frames.stop, frames.step))
        self.records = [record for record in self.records if record.when not in deleted]
        self.unused["frames that were deleted in CVAT"] += len(deleted)
        if self.uncertain and not self.frames_with_people():  # the video is labelled, but not with boxes
            self.uncertain.update(frames)
        self.drop_uncertain()
        return np.setdiff1d(np.array(frames, int), np.array([*deleted, *self.uncertain], int))

    def frames_with_people(self) -> set[int]:
        return {int(record.when) for record in self.records if not record.ignore}

    def drop_uncertain(self) -> None:
        """Keep as `uncertain` only the frames that have no people, and drop their ignore regions."""
        self.uncertain -= self.frames_with_people()
        self.records = [record for record in self.records if record.when not in self.uncertain]

    def _track_records(
        self, track: Element, number: int, boxes: Shapes, frames: range, offset: int, complete: bool
    ) -> Iterator[BoxRecord]:
        """Yield a track's boxes. In a gap of a track that lists its other frames, they are ignore regions."""
        label, attributes = track.get("label", "").strip(), _attributes_of(track)
        ignore = label in self.mapper.roles.regions
        for (frame, box), (until, following) in pairwise(boxes):
            attributes |= _attributes_of(box)
            if _is_outside(box):
                continue
            corners, actions = _corners(box), self.mapper.actions_of(label, attributes.items())
            place = f"track {number}, frame {frame + offset}"
            yield BoxRecord("", frame, corners, place, actions, number, ignore)
            for between in range(frame + frames.step, min(until, frames.stop), frames.step):
                moved = interpolate_box(corners, _corners(following), (between - frame) / (until - frame))
                yield BoxRecord("", between, moved, place, actions, number, ignore or complete)


def _corners(box: Element) -> Corners:
    return rotated_bounds(
        [float(box.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr")], float(box.get("rotation", 0))
    )


def _outline(shape: Element) -> Corners | None:
    """Return the box around a polygon, a mask or an ellipse."""
    if shape.tag == "polygon":
        return bounding_box([float(number) for number in shape.attrib["points"].replace(";", ",").split(",")])
    if shape.tag == "mask":
        return xywh_to_xyxy(*(float(shape.attrib[name]) for name in ("left", "top", "width", "height")))
    if shape.tag == "ellipse":
        x, y, rx, ry = (float(shape.attrib[name]) for name in ("cx", "cy", "rx", "ry"))
        return rotated_bounds((x - rx, y - ry, x + rx, y + ry), float(shape.get("rotation", 0)))
    return None


def _is_outside(shape: Element) -> bool:
    """Return whether a shape is out of view. A skeleton is when all of its points are."""
    points = shape.findall("points")
    return shape.get("outside") == "1" or (bool(points) and all(map(_is_outside, points)))


def _attributes_of(element: Element) -> dict[str, str]:
    return {one.get("name", "").strip(): (one.text or "").strip() for one in element.iterfind("attribute")}


def _action_mapper(roots: Sequence[Element], options: LabelOptions, source: Path) -> ActionMapper:
    """Work out what the labels and attributes mean. A label with no boxes gets no role, unless it names a person."""
    counts: Counter[str] = Counter()
    values_of: dict[str, AttributeValues] = {}
    value_counts: Counter[tuple[str, str, str]] = Counter()
    not_boxes = set()
    for root in roots:
        for element in root.iterfind("meta//labels/label"):
            label = element.findtext("name", "").strip()
            counts[label] += 0
            if element.findtext("type", "any").strip() not in ("any", "rectangle") or element.findtext("parent"):
                not_boxes.add(label)
            for name, values in _declared_values(element):
                known = values_of.setdefault(label, {})
                known[name] = list(dict.fromkeys(known.get(name, []) + values))
        for label, shape in _visible_shapes(root):
            counts[label] += shape.tag == "box"
            if shape.tag != "box":
                not_boxes.add(label)
            value_counts.update((label, *pair) for pair in _attributes_of(shape).items() if pair[1] not in UNSET)
        for track in root.iterfind("track"):
            value_counts.update((track.get("label", "").strip(), *pair) for pair in _attributes_of(track).items())

    # Free text is a choice too, among the values that it has, where it holds the actions.
    declared = {(label, name) for label, known in values_of.items() for name in known}
    for label, name, value in value_counts:
        if (label, name) not in declared and (ACTION_ATTRIBUTE.fullmatch(name) or name in options.attributes):
            values_of.setdefault(label, {}).setdefault(name, []).append(value)

    unboxed = {label for label in not_boxes if not counts[label] and not options.means_person(label)}
    named = {*options.people, *options.ignore}
    mapper = ActionMapper(
        {label: n for label, n in counts.items() if label not in unboxed - named}, values_of, options, source
    )
    mapper.report_unused(value_counts)
    return mapper


def _visible_shapes(root: Element) -> Iterator[tuple[str, Element]]:
    """Yield each visible shape or tag of an export, with its label."""
    for parent in root:
        for shape in parent if parent.tag in ("track", "image") else ():
            if shape.tag != "attribute" and not _is_outside(shape):
                yield (parent if parent.tag == "track" else shape).get("label", "").strip(), shape


def _vocabulary(root: Element) -> set[str]:
    """Return the names of an export's labels and attributes, and the attributes' values."""
    words = {one.get("label", "").strip() for one in root.iter() if "label" in one.attrib}
    for label in root.iterfind("meta//labels/label"):
        words.add(label.findtext("name", "").strip())
        words.update(word for name, values in _declared_values(label) for word in (name, *values))
    return words | {(one.text or "").strip() for one in root.iter("attribute")}


def _declared_values(label: Element) -> Iterator[tuple[str, list[str]]]:
    """Yield the possible values of each attribute that is a choice."""
    for attribute in label.iterfind("attributes/attribute"):
        if old := OLD_ATTRIBUTE_SYNTAX.fullmatch((attribute.text or "").strip()):
            kind, name, values = old[1], old[2], old[3].split(",")
        else:
            kind, name = attribute.findtext("input_type", "").strip(), attribute.findtext("name", "")
            values = attribute.findtext("values", "").splitlines()
        choices = ["true"] if kind == "checkbox" else [value for value in map(str.strip, values) if value not in UNSET]
        if kind in ("checkbox", "radio", "select") and choices:
            yield name.strip(), choices


class _DeletedFrames(BaseModel):
    """The deleted frames of a task, counted by their position in it.

    The XML does not list them, but a backup's task.json does, and so does the API's data/meta of a task or job.
    """

    name: str | None = None  # of the task, which only a backup gives
    frames: list[NonNegativeInt] = Field(
        [], validation_alias=AliasChoices("deleted_frames", AliasPath("data", "deleted_frames"))
    )


def _read_deleted_frames(files: LabelFiles) -> dict[Path, _DeletedFrames]:
    """Read each JSON file among the labels that lists deleted frames."""
    found = {}
    for path in files.relative:
        is_json = path != files.source and path.suffix.lower() == ".json" and path.stat().st_size
        if is_json and '"deleted_frames"' in (text := read_text(path)):
            found[path] = parse_json(text, _DeletedFrames, path, "a CVAT task's backup or metadata")
    return {path: one for path, one in found.items() if one.frames}


def _with_deleted_frames(tasks: list[_Task], files: LabelFiles) -> list[_Task]:
    """Give each list of deleted frames to the task that it names, or to the video that its file is named after."""
    videos = {task.video for task in tasks}
    for path, listed in _read_deleted_frames(files).items():
        owners = {task.video for task in tasks if listed.name and listed.name == task.meta.findtext("name")}
        if not owners:
            names = [canonical_name(listed.name or ""), *files.enclosing_names(path)]
            owners = next(({name} for name in names if name in videos), videos)
        if len(owners) > 1:
            raise UserError(
                f"It is not clear which video's deleted frames {path} lists. Name it or its folder after the video."
            )
        for number, task in enumerate(tasks):
            if task.video in owners:
                # A job begins part of the way through its task.
                first = task.meta.findtext("segments/segment/start", "") if task.meta.tag == "job" else "0"
                start = task.frames.start - int(first) * task.frames.step if first.strip().isdecimal() else 0
                deleted = {start + position * task.frames.step for position in listed.frames}
                tasks[number] = replace(task, deleted=task.deleted | set(filter(task.frames.__contains__, deleted)))
    return tasks
