"""CVAT for video 1.1 and CVAT for images 1.1: the XML of tasks, jobs or projects."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError
from actorlab.data.importers.attributes import Actions
from actorlab.data.importers.cvat_actions import is_outside, read_actions, words_in
from actorlab.data.importers.cvat_deleted import read_deleted_frames
from actorlab.data.importers.cvat_shapes import Drawing
from actorlab.data.importers.frames import CVAT_FRAME, on_images, place_images
from actorlab.data.importers.joining import joined
from actorlab.data.importers.records import to_rows
from actorlab.data.importers.roles import LabelOptions, report_unused
from actorlab.data.labels import SPLIT_NAMES, Labels
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_xml, read_bytes
from actorlab.data.shelf import Shelf
from actorlab.data.video_files import bare_name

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
            names = list(map(bare_name, names))  # otherwise, an extension shows that the task was given pictures
        return not all(map(CVAT_FRAME.fullmatch, names))


def read(
    files: LabelFiles, shelf: Shelf, asked: LabelOptions, stills: bool = False, first_frame: int | None = None
) -> Labels:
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
        labels = _read_images(tasks, meaning, files, shelf, stills, first_frame)
    else:
        named = [replace(one, video=one.video or shelf.named_after(files.enclosing_names(one.path))) for one in tasks]
        labels = _read_videos(_with_deleted_frames(named, files), meaning, shelf)
    classes, offered = dict.fromkeys(meaning.classes), {str(path): words_in(root) for path, root in roots.items()}
    return joined(replace(labels, classes=classes, exclusive=meaning.exclusive, signed_sizes=True), offered)


def _with_deleted_frames(tasks: list[Task], files: LabelFiles) -> list[Task]:
    """A list of deleted frames is for the task that it names, or for the video that its file or folder is named for."""
    videos = {task.video for task in tasks}
    for path, listed in read_deleted_frames(files).items():
        owners = {task.video for task in tasks if listed.name and listed.name == task.meta.findtext("name")}
        if not owners:
            names = [bare_name(listed.name or ""), *files.enclosing_names(path)]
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


def _read_videos(tasks: list[Task], meaning: Actions, shelf: Shelf) -> Labels:
    by_video: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        by_video[task.video].append(task)
    _refuse_namesakes(by_video)
    shelf.open_by_frame(by_video)
    lengths = {video: max(task.frames[-1] for task in parts) + 1 for video, parts in by_video.items()}
    problems = list(shelf.wrong_lengths(lengths, whole=False))

    boxes, keyframes = [], []
    unused: Counter[str] = Counter()
    for task in tasks:
        frames = range(task.frames.start, min(task.frames.stop, shelf.frame_count(task.video)), task.frames.step)
        drawing = Drawing(meaning, deleted=task.deleted)
        labelled = (_draw_frames if task.images else _draw_tracks)(task, frames, drawing, problems)
        if len(labelled) and not drawing.frames_with_people():
            log.warning(
                "Nobody is drawn on %d frames of %s, so they say that nobody is there.", len(labelled), task.video
            )
        boxes.append(to_rows(drawing.records, "frame").assign(video=task.video, file=str(task.path)))
        keyframes.append(pd.DataFrame({"video": task.video, "frame": labelled, "file": str(task.path)}))
        unused += drawing.unused
    report_unused(unused)
    return Labels(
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
    numbers = [int(bare_name(image.attrib["name"])[-6:]) - task.offset for image in task.images]
    for frame, image in zip(numbers, task.images, strict=True):
        _draw_image(image, frame, task, drawing, problems)
    return np.intersect1d(drawing.keyframes(frames), numbers)


def _read_images(
    tasks: list[Task], meaning: Actions, files: LabelFiles, shelf: Shelf, stills: bool, first_frame: int | None
) -> Labels:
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
    names = [(bare_name(image.get("name", "")), files.enclosing_names(task.path)) for task, image in images]
    places = place_images(names, shelf, stills, first_frame).assign(file=[str(task.path) for task, _ in images])
    boxes = to_rows(drawing.records, "image").astype({"image": int})
    boxes["file"] = places.file.to_numpy()[boxes.image]
    return Labels(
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
        video = next((PurePosixPath(bare_name(name.strip())).name for name in names if name and name.strip()), "")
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
