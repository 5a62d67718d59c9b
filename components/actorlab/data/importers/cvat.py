"""CVAT for video 1.1 and CVAT for images 1.1: the XML of tasks, jobs or projects."""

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
from actorlab.data.importing.frames import CVAT_FRAME, on_images, place_images
from actorlab.data.importing.joining import join_exports
from actorlab.data.importing.labels import SPLIT_NAMES, BoxRecord, ParsedLabels, records_to_rows
from actorlab.data.importing.roles import (
    HOLDS_ACTIONS,
    OBJECT,
    UNSET,
    Actions,
    LabelOptions,
    Options,
    report_attributes,
    report_unused,
)
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_json, parse_xml, read_bytes, read_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """A task or a job, with the tracks or images that its export has for it."""

    path: Path
    meta: Element
    video: str  # empty if the export does not say
    frames: range  # of the video
    offset: int  # a project numbers frames on from its previous task
    size: tuple[int, int] | None
    split: str | None
    tracks: list[tuple[int, Element]]  # with their places in the export
    images: list[Element]
    deleted: frozenset[int] = frozenset()  # frames of the video

    @property
    def is_of_images(self) -> bool:
        """A task that was made from a video may be exported as images too, which CVAT then names by their frames."""
        names = [image.get("name", "") for image in self.images]
        if self.meta.findtext("mode", "").strip() == "interpolation":
            names = list(map(canonical_name, names))  # otherwise, an extension shows that the task was given pictures
        return not all(map(CVAT_FRAME.fullmatch, names))


def read(
    files: LabelFiles,
    video_index: VideoIndex,
    asked: LabelOptions,
    stills: bool = False,
    first_frame: int | None = None,
) -> ParsedLabels:
    names = {path.name.lower() for path in files.relative}
    if {"task.json", "annotations.json"} <= names and not any(name.endswith(".xml") for name in names):
        raise UserError(
            f"{files.source} is a backup, whose labels are not read. Export the task as `CVAT for video 1.1`, and "
            "import a folder with both zips, so that the backup says which frames were deleted."
        )
    roots = {path: parse_xml(read_bytes(path), path) for path in files.having(".xml")}
    tasks = [task for path, root in roots.items() for task in _tasks(root, path)]
    kinds = {task.is_of_images or (stills and bool(task.images)) for task in tasks}
    if len(kinds) > 1:
        raise UserError(f"{files.source} has both tasks of images and tasks of videos. Export and import them apart.")
    meaning = read_actions(list(roots.values()), asked, files.source)
    if kinds == {True}:
        labels = _read_images(tasks, meaning, files, video_index, stills, first_frame)
    else:
        named = [
            replace(one, video=one.video or video_index.named_after(files.enclosing_names(one.path))) for one in tasks
        ]
        labels = _read_videos(_with_deleted_frames(named, files), meaning, video_index)
    classes, offered = dict.fromkeys(meaning.classes), {str(path): words_in(root) for path, root in roots.items()}
    return join_exports(replace(labels, classes=classes, exclusive=meaning.exclusive, signed_sizes=True), offered)


def _with_deleted_frames(tasks: list[Task], files: LabelFiles) -> list[Task]:
    """A list of deleted frames is for the task that it names, or for the video that its file or folder is named for."""
    videos = {task.video for task in tasks}
    for path, listed in read_deleted_frames(files).items():
        owners = {task.video for task in tasks if listed.name and listed.name == task.meta.findtext("name")}
        if not owners:
            names = [canonical_name(listed.name or ""), *files.enclosing_names(path)]
            owners = next(({name} for name in names if name in videos), videos)
        if len(owners) > 1:
            raise UserError(
                f"It is not clear whose deleted frames {path} lists. Name it or its folder after the video."
            )
        for number, task in enumerate(tasks):
            if task.video in owners:
                # A job begins part of the way through its task.
                first = task.meta.findtext("segments/segment/start", "") if task.meta.tag == "job" else "0"
                start = task.frames.start - int(first) * task.frames.step if first.strip().isdecimal() else 0
                deleted = {start + place * task.frames.step for place in listed.frames}
                tasks[number] = replace(task, deleted=task.deleted | set(filter(task.frames.__contains__, deleted)))
    return tasks


def _read_videos(tasks: list[Task], meaning: Actions, video_index: VideoIndex) -> ParsedLabels:
    by_video: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        by_video[task.video].append(task)
    _refuse_namesakes(by_video)
    video_index.open_by_frame(by_video)
    lengths = {video: max(task.frames[-1] for task in parts) + 1 for video, parts in by_video.items()}
    problems = list(video_index.wrong_lengths(lengths, whole=False))

    boxes, keyframes = [], []
    unused: Counter[str] = Counter()
    for task in tasks:
        frames = range(task.frames.start, min(task.frames.stop, video_index.frame_count(task.video)), task.frames.step)
        drawing = Drawing(meaning, deleted=task.deleted)
        labelled = (_draw_frames if task.images else _draw_tracks)(task, frames, drawing, problems)
        if len(labelled) and not drawing.frames_with_people():
            log.warning(
                "Nobody is drawn on %d frames of %s, so they say that nobody is there.", len(labelled), task.video
            )
        boxes.append(records_to_rows(drawing.records, "frame").assign(video=task.video, file=str(task.path)))
        keyframes.append(pd.DataFrame({"video": task.video, "frame": labelled, "file": str(task.path)}))
        unused += drawing.unused
    report_unused(unused)
    return ParsedLabels(
        pd.concat(boxes, ignore_index=True),
        pd.concat(keyframes, ignore_index=True),
        sizes={task.video: task.size for task in tasks if task.size},
        splits={task.video: task.split for task in tasks if task.split},
        interval=1,
        problems=problems,
    )


def _draw_tracks(task: Task, frames: range, drawing: Drawing, problems: list[Problem]) -> np.ndarray:
    """Add a task's tracks to the drawing, and return the frames that are labelled."""
    for position, track in task.tracks:
        with _reporting(problems, task.path, f"track {track.get('id', position)}"):
            shapes = [(int(shape.attrib["frame"]) - task.offset, shape) for shape in track if shape.tag != "attribute"]
            if strays := [frame for frame, shape in shapes if frame not in task.frames and not is_outside(shape)]:
                raise ValueError(f"frame {strays[0]} is not one of its task's frames")
            if shapes:
                shapes.sort(key=lambda pair: pair[0])
                drawing.add_track(track, int(track.get("id", position)), shapes, frames, task.offset)
    return drawing.keyframes(frames)


def _draw_frames(task: Task, frames: range, drawing: Drawing, problems: list[Problem]) -> np.ndarray:
    """The same for a video that was exported as images. The export leaves out the frames that were deleted."""
    numbers = [int(canonical_name(image.attrib["name"])[-6:]) - task.offset for image in task.images]
    for frame, image in zip(numbers, task.images, strict=True):
        _draw_image(image, frame, task, drawing, problems)
    return np.intersect1d(drawing.keyframes(frames), numbers)


def _read_images(
    tasks: list[Task],
    meaning: Actions,
    files: LabelFiles,
    video_index: VideoIndex,
    stills: bool,
    first_frame: int | None,
) -> ParsedLabels:
    images = [(task, image) for task in tasks for image in task.images]
    drawing, sizes = Drawing(meaning), []
    problems: list[Problem] = []
    for row, (task, image) in enumerate(images):
        _draw_image(image, row, task, drawing, problems)
        sizes.append(
            tuple(int(text) if (text := image.get(side, "")).isdecimal() else 0 for side in ("width", "height"))
        )
    drawing.drop_doubtful()
    report_unused(drawing.unused)
    names = [(canonical_name(image.get("name", "")), files.enclosing_names(task.path)) for task, image in images]
    places = place_images(names, video_index, stills, first_frame).assign(file=[str(task.path) for task, _ in images])
    boxes = records_to_rows(drawing.records, "image").astype({"image": int})
    boxes["file"] = places.file.to_numpy()[boxes.image]
    return ParsedLabels(
        *on_images(boxes, places.drop(index=drawing.doubtful)),
        sizes={video: (w, h) for video, (w, h) in zip(places.video, sizes, strict=True) if w and h},
        splits={video: task.split for video, (task, _) in zip(places.video, images, strict=True) if task.split},
        problems=problems,
    )


def _draw_image(image: Element, frame: int, task: Task, drawing: Drawing, problems: list[Problem]) -> None:
    place = f"image {image.get('name', '')}"
    for shape in image:
        with _reporting(problems, task.path, place):
            drawing.add_shape(shape.get("label", "").strip(), shape, frame, place)


@contextmanager
def _reporting(problems: list[Problem], path: Path, place: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError) as error:
        cause = "Unknown class or missing field" if isinstance(error, KeyError) else "A shape cannot be read"
        problems.append(Problem(str(path), None, f"{place}: {error}", cause, "correct it in CVAT, and export again."))


def _refuse_namesakes(by_video: dict[str, list[Task]]) -> None:
    """Jobs are parts of one task. Two tasks that label the same frames may well be of two videos with one name."""
    for video, parts in by_video.items():
        for a, b in combinations((task for task in parts if task.meta.tag == "task"), 2):
            different = a.meta.findtext("id") != b.meta.findtext("id") or a.path == b.path
            if different and a.frames.start <= b.frames[-1] and b.frames.start <= a.frames[-1]:
                raise UserError(
                    f"Two tasks, in {a.path} and {b.path}, label the same frames of a video called {video}. If it is "
                    "one video, export and import them one at a time."
                )


def _tasks(root: Element, path: Path) -> list[Task]:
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
            frames, offset = _frames(element), offsets.get(subset, 0)
            holder = element if len(ids) > 1 or element.find("original_size") is not None else root
            sides = [int(holder.findtext(f".//original_size/{side}", "0")) for side in ("width", "height")]
        except ValueError as error:
            raise UserError(f"{path}: the {element.tag} {video} has a bad size or frame range: {error}") from error
        size, split = (sides[0], sides[1]) if all(sides) else None, SPLIT_NAMES.get(subset.lower())
        images = [image for _, image in owned["image", task_id]]
        tasks.append(Task(path, element, video, frames, offset, size, split, owned["track", task_id], images))
        offsets[subset] = offset + frames.start + frames.step * len(frames)
    return tasks


def _frames(task: Element) -> range:
    start, size = int(task.findtext("start_frame") or 0), int(task.findtext("size", ""))
    step = int((task.findtext("frame_filter") or "").strip().removeprefix("step=") or 1)
    if not 0 < size < 2**31 or step < 1 or start < 0:
        raise ValueError(f"{size} frames from {start} at step {step}")
    return range(start, start + size * step, step)


# JOINED: The boxes of a CVAT export, and which frames they show to have been labelled.

Shapes = list[tuple[int, Element]]  # with their frames, in order


@dataclass
class Drawing:
    """What is drawn on one video, or on a list of images. Records have only a frame, and get their video later."""

    meaning: Actions
    records: list[BoxRecord] = field(default_factory=list)
    unused: Counter[str] = field(default_factory=Counter)
    doubtful: set[int] = field(default_factory=set)  # frames with something unread that may be a person
    listed: set[int] = field(default_factory=set)  # frames that any track has a shape on
    skipped: set[int] = field(default_factory=set)  # frames that a track leaves out, though it lists all its others
    deleted: frozenset[int] = frozenset()  # frames that CVAT says were deleted
    cut_short: set[int] = field(default_factory=set)  # the last frames of tracks that stop while being interpolated

    def add_shape(self, label: str, shape: Element, frame: int, place: str) -> None:
        """A shape on one frame. A person who is not drawn as a box becomes an ignore region."""
        roles = self.meaning.roles
        if shape.tag == "box":
            if roles.keeps(label):
                actions = self.meaning.of(label, attributes_of(shape).items())
                self.records.append(BoxRecord("", frame, _corners(shape), place, actions, None, label in roles.regions))
            return
        self.unused[f"{shape.tag} shapes labelled {label}" if shape.tag != "tag" else f"tags labelled {label}"] += 1
        if label in roles.people or (shape.tag in ("skeleton", "points", "tag") and not OBJECT.fullmatch(label)):
            self.doubtful.add(frame)
        if roles.keeps(label) and shape.tag != "skeleton" and (corners := _outline(shape)):
            self.records.append(BoxRecord("", frame, corners, place, ignore=True))

    def add_track(self, track: Element, number: int, shapes: Shapes, frames: range, offset: int) -> None:
        """Exports list every frame. Where a track has only its keyframes, boxes glide and attributes hold."""
        label, step = track.get("label", "").strip(), frames.step
        visible = [(frame, shape) for frame, shape in shapes if not is_outside(shape)]
        gaps = [(a, b) for (a, shape), (b, _) in pairwise(shapes) if b - a > step and not is_outside(shape)]
        steps = [b - a for (a, first), (b, second) in pairwise(shapes) if not (is_outside(first) or is_outside(second))]
        complete = steps.count(step) > len(steps) / 2 or any(shape.get("keyframe") == "0" for _, shape in shapes)
        self.listed.update(frame for frame, _ in shapes)
        if shapes[-1][1].get("keyframe") == "0" and not is_outside(shapes[-1][1]):
            self.cut_short.add(shapes[-1][0])
        if complete:
            self.skipped.update(frame for a, b in gaps for frame in range(a + step, min(b, frames.stop), step))

        # CVAT exports a box that was drawn on one frame as a track too.
        if (len(visible) == 1 and not gaps) or any(shape.tag != "box" for _, shape in shapes):
            for frame, shape in visible:
                shape.extend(track.findall("attribute"))
                self.add_shape(label, shape, frame, f"track {number}, frame {frame + offset}")
        elif self.meaning.roles.keeps(label):
            end = frames.stop if gaps and not complete else 0
            self.records += self._follow(track, number, [*shapes, (end, shapes[-1][1])], frames, offset, complete)

    def keyframes(self, frames: range) -> np.ndarray:
        """The frames of a video that were labelled. Those that every track leaves out were deleted from the task."""
        deleted = (self.skipped - self.listed) | self.deleted
        # CVAT writes an open track up to the task's last frame, unless the last frames were deleted.
        if (last := max(self.listed, default=0)) in self.cut_short:
            deleted |= set(range(last + frames.step, frames.stop, frames.step))
        self.records = [record for record in self.records if record.when not in deleted]
        self.unused["frames that were deleted in CVAT"] += len(deleted)
        if self.doubtful and not self.frames_with_people():  # the video is labelled, but not with boxes
            self.doubtful.update(frames)
        self.drop_doubtful()
        return np.setdiff1d(np.array(frames, int), np.array([*deleted, *self.doubtful], int))

    def frames_with_people(self) -> set[int]:
        return {int(record.when) for record in self.records if not record.ignore}

    def drop_doubtful(self) -> None:
        """Keep in `doubtful` the frames that would otherwise say that nobody is there, and forget their regions."""
        self.doubtful -= self.frames_with_people()
        self.records = [record for record in self.records if record.when not in self.doubtful]

    def _follow(
        self, track: Element, number: int, boxes: Shapes, frames: range, offset: int, complete: bool
    ) -> Iterator[BoxRecord]:
        """In the gap of a track that lists its other frames, the person may or may not be there, and is ignored."""
        label, attributes = track.get("label", "").strip(), attributes_of(track)
        ignore = label in self.meaning.roles.regions
        for (frame, box), (until, following) in pairwise(boxes):
            attributes |= attributes_of(box)
            if is_outside(box):
                continue
            corners, actions = _corners(box), self.meaning.of(label, attributes.items())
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
    """The box around a polygon, a mask or an ellipse."""
    if shape.tag == "polygon":
        return bounding_box([float(number) for number in shape.attrib["points"].replace(";", ",").split(",")])
    if shape.tag == "mask":
        return xywh_to_xyxy(*(float(shape.attrib[name]) for name in ("left", "top", "width", "height")))
    if shape.tag == "ellipse":
        x, y, rx, ry = (float(shape.attrib[name]) for name in ("cx", "cy", "rx", "ry"))
        return rotated_bounds((x - rx, y - ry, x + rx, y + ry), float(shape.get("rotation", 0)))
    return None


# JOINED: The labels and attributes of CVAT exports.

OLD_SPELLING = re.compile(r"[@~](\w+)=([^:]+):(.*)", re.DOTALL)  # ~select=action:standing,walking


def shapes_in(root: Element) -> Iterator[tuple[str, Element]]:
    """Each visible shape or tag of an export, with its label."""
    for parent in root:
        for shape in parent if parent.tag in ("track", "image") else ():
            if shape.tag != "attribute" and not is_outside(shape):
                yield (parent if parent.tag == "track" else shape).get("label", "").strip(), shape


def is_outside(shape: Element) -> bool:
    """A skeleton is out of view when all of its points are."""
    points = shape.findall("points")
    return shape.get("outside") == "1" or (bool(points) and all(map(is_outside, points)))


def attributes_of(element: Element) -> dict[str, str]:
    return {one.get("name", "").strip(): (one.text or "").strip() for one in element.iterfind("attribute")}


def read_actions(roots: Sequence[Element], asked: LabelOptions, source: Path) -> Actions:
    """Labels that are only for skeletons, polygons, tags and the like get no role, unless they name a person."""
    counts: Counter[str] = Counter()
    options: dict[str, Options] = {}
    answers: Counter[tuple[str, str, str]] = Counter()
    not_boxes = set()
    for root in roots:
        for element in root.iterfind("meta//labels/label"):
            label = element.findtext("name", "").strip()
            counts[label] += 0
            if element.findtext("type", "any").strip() not in ("any", "rectangle") or element.findtext("parent"):
                not_boxes.add(label)
            for name, values in _declared_options(element):
                known = options.setdefault(label, {})
                known[name] = list(dict.fromkeys(known.get(name, []) + values))
        for label, shape in shapes_in(root):
            counts[label] += shape.tag == "box"
            if shape.tag != "box":
                not_boxes.add(label)
            answers.update((label, *pair) for pair in attributes_of(shape).items() if pair[1] not in UNSET)
        for track in root.iterfind("track"):
            answers.update((track.get("label", "").strip(), *pair) for pair in attributes_of(track).items())

    # Free text is a choice too, among the values that it has, where it holds the actions.
    declared = {(label, name) for label, known in options.items() for name in known}
    for label, name, value in answers:
        if (label, name) not in declared and (HOLDS_ACTIONS.fullmatch(name) or name in asked.attributes):
            options.setdefault(label, {}).setdefault(name, []).append(value)

    unboxed = {label for label in not_boxes if not counts[label] and not asked.means_person(label)}
    named = {*asked.people, *asked.ignore}
    actions = Actions({label: n for label, n in counts.items() if label not in unboxed - named}, options, asked, source)
    uses: Counter[str] = Counter()
    for (label, name, _), count in answers.items():
        uses[name] += count * (label in actions.roles.people)
    report_attributes(uses, actions.chosen)
    return actions


def words_in(root: Element) -> set[str]:
    """The names of an export's labels and attributes, and the values of those."""
    words = {one.get("label", "").strip() for one in root.iter() if "label" in one.attrib}
    for label in root.iterfind("meta//labels/label"):
        words.add(label.findtext("name", "").strip())
        words.update(word for name, values in _declared_options(label) for word in (name, *values))
    return words | {(one.text or "").strip() for one in root.iter("attribute")}


def _declared_options(label: Element) -> Iterator[tuple[str, list[str]]]:
    """The values of each attribute that is a choice."""
    for attribute in label.iterfind("attributes/attribute"):
        if old := OLD_SPELLING.fullmatch((attribute.text or "").strip()):
            kind, name, values = old[1], old[2], old[3].split(",")
        else:
            kind, name = attribute.findtext("input_type", "").strip(), attribute.findtext("name", "")
            values = attribute.findtext("values", "").splitlines()
        choices = ["true"] if kind == "checkbox" else [value for value in map(str.strip, values) if value not in UNSET]
        if kind in ("checkbox", "radio", "select") and choices:
            yield name.strip(), choices


# JOINED: The frames that were deleted in CVAT. Its XML does not list them, but a task's backup and metadata do.


class DeletedFrames(BaseModel):
    """A backup's task.json, or the API's data/meta of a task or job. Frames are counted by their place in the task."""

    name: str | None = None  # of the task, which only a backup gives
    frames: list[NonNegativeInt] = Field(
        [], validation_alias=AliasChoices("deleted_frames", AliasPath("data", "deleted_frames"))
    )


def read_deleted_frames(files: LabelFiles) -> dict[Path, DeletedFrames]:
    """From each JSON file among the labels that lists some."""
    found = {}
    for path in files.relative:
        is_json = path != files.source and path.suffix.lower() == ".json" and path.stat().st_size
        if is_json and '"deleted_frames"' in (text := read_text(path)):
            found[path] = parse_json(text, DeletedFrames, path, "a CVAT task's backup or metadata")
    return {path: one for path, one in found.items() if one.frames}
