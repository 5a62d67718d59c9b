"""Imports YOLO's text files as Darknet, Ultralytics and CVAT write them: a class, a centre and a size."""

import logging
import re
from collections import Counter
from pathlib import Path, PurePosixPath

import numpy as np

from actorlab.core.errors import Problem, UserError
from actorlab.data.geometry import MAX_COORDINATE, Corners, bounding_box, xywh_to_xyxy
from actorlab.data.importing.frames import attach_boxes, bad_line_problem, locate_images, read_box_lines
from actorlab.data.importing.labels import (
    SPLIT_NAMES,
    BoxRecord,
    ParsedLabels,
    check_boxes_are_centred,
    records_to_rows,
)
from actorlab.data.importing.roles import LabelOptions, choose_roles, report_unused
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_yaml, read_text
from actorlab.data.reading.label_maps import read_label_map

LINE_FORM = "a class id, and then x, y, width and height in fractions, with x and y at the centre"
NAMES_FILE = re.compile(r"(classes|labels)\.txt|.*\.(names|ya?ml)", re.IGNORECASE)
LIST_FILE = re.compile(r"(train|val|valid|validation|test|default)\.txt", re.IGNORECASE)
# Folders that belong to the layout, and are no part of an image's name.
LAYOUT = re.compile(r"labels|images|data|default|(?:obj_)?(train|val|valid|validation|test)(?:_data|\d{4})?", re.I)

log = logging.getLogger(__name__)


def read(
    files: LabelFiles,
    video_index: VideoIndex,
    options: LabelOptions,
    labels: Path | None = None,
    stills: bool = False,
    first_frame: int | None = None,
) -> ParsedLabels:
    """Read the labels, with the class names from `labels` or from a file beside them."""
    images = _images(files)
    maps = [labels] if labels else _label_maps(files)
    name_of = _class_names(maps)

    problems: list[Problem] = []
    lines = [
        (row, path, *line)
        for row, (path, _) in enumerate(images)
        for line in ([] if LIST_FILE.fullmatch(path.name) else read_box_lines(path, LINE_FORM, problems))
    ]
    has_keypoints = any(map(_has_keypoints, maps)) or _are_poses([values for *_, values in lines])
    ids = Counter(class_id for _, _, _, class_id, _ in lines)
    if not name_of and not options.people:
        raise UserError(
            f"{files.source} has no list of class names. Give one as --labels, or say which of the ids "
            f"{sorted(ids)} are people, as in `--people 0`."
        )
    name_of = name_of or {class_id: str(class_id) for class_id in sorted(ids)}
    roles = choose_roles({name: ids[class_id] for class_id, name in name_of.items()}, options, files.source)

    records, origins = [], []
    for row, path, number, class_id, values in lines:
        if class_id not in name_of:
            fix = f"use the list of names that goes with the labels. This one has the ids 0 to {max(name_of)}."
            problems.append(Problem(str(path), number, f"class {class_id}", "Unknown class", fix))
        elif (shape := _parse_shape(values, has_keypoints)) is None:
            form = f"{LINE_FORM}. Remove any confidence, and import corners in pixels as `ucf24`"
            problems.append(bad_line_problem(path, number, [class_id, *values], form))
        elif roles.keeps(label := name_of[class_id]):
            records.append(
                BoxRecord(
                    "", row, shape[0], f"class {label}", roles.actions_of(label), shape[1], label in roles.regions
                )
            )
            origins.append((str(path), number))
    if not problems:
        check_boxes_are_centred(
            np.array([values for *_, values in lines if len(values) == 4]), files.source, f"Write {LINE_FORM}."
        )
    report_unused({"skeletons, whose boxes are read": len(records) * has_keypoints})
    boxes = records_to_rows(records, "image").astype({"image": int})
    boxes = boxes.assign(file=[file for file, _ in origins], row=np.array([number for _, number in origins], int))

    names = [_image_name(relative) for _, relative in images]
    if len(set(names)) < len(names):  # such as train/1 and val/1, which their folders tell apart
        names = [_image_name(relative, whole=True) for _, relative in images]
    named = [(name, files.enclosing_names(path)[1:]) for name, (path, _) in zip(names, images, strict=True)]
    located = locate_images(named, video_index, stills, first_frame)
    return ParsedLabels(
        *attach_boxes(boxes, located),
        classes={name: class_id for class_id, name in name_of.items() if name in roles.classes},
        exclusive=True,
        in_pixels=False,
        splits=_splits(list(located.video), [_split(relative) for _, relative in images]),
        problems=problems,
        signed_sizes=True,
    )


def _images(files: LabelFiles) -> list[tuple[Path, PurePosixPath]]:
    """Return each image's label file and path. An image in a list such as train.txt may have no file of its own."""
    texts = [path for path in files.find(".txt") if not NAMES_FILE.fullmatch(path.name)]
    texts = [path for path in texts if not path.name.lower().startswith("readme")]
    lists = [path for path in texts if LIST_FILE.fullmatch(path.name)]
    images = [
        (path, files.relative[path] if path != files.source else PurePosixPath(path.name))
        for path in texts
        if path not in lists
    ]
    if not images:
        raise UserError(f"{files.source} holds no text file for an image.")
    for path in lists:
        folder = files.relative[path].parent
        known = {relative.stem for _, relative in images if relative.is_relative_to(folder)}
        for line in read_text(path).split("\n") if path.stat().st_size else ():
            listed = PurePosixPath(canonical_name(line.strip()) + ".txt")
            if line.strip() and listed.stem not in known:
                images.append((path, folder / path.stem / listed.name))
    return images


def _image_name(relative: PurePosixPath, whole: bool = False) -> str:
    folders = ["images" if part == "labels" else part.removesuffix(".zip") for part in relative.parent.parts]
    return canonical_name("/".join([*(part for part in folders if whole or not LAYOUT.fullmatch(part)), relative.stem]))


def _split(relative: PurePosixPath) -> str | None:
    named = [found[1].lower() for part in relative.parent.parts if (found := LAYOUT.fullmatch(part)) and found[1]]
    return SPLIT_NAMES[named[-1]] if named else None


def _splits(videos: list[str], splits: list[str | None]) -> dict[str, str]:
    """Return the splits that the folders give.

    One name for all, as CVAT writes, or a divided video makes them unusable.
    """
    pairs = set(zip(videos, splits, strict=True))
    if len(set(splits)) < 2:
        return {}
    if len(pairs) > len(set(videos)):
        log.warning("The folders' split is not used, because it divides the frames of a video.")
        return {}
    return {video: split for video, split in pairs if split}


def _label_maps(files: LabelFiles) -> list[Path]:
    """Find the lists of names among the labels or, for a folder such as labels/train, in the folders above it."""
    found = [path for path in files.relative if NAMES_FILE.fullmatch(path.name)]
    for folder in files.source.resolve().parents[:2]:
        found = found or [
            folder / name for name in ("data.yaml", "obj.names", "classes.txt") if (folder / name).is_file()
        ]
    return found


def _class_names(maps: list[Path]) -> dict[int, str]:
    """Return the class names by id. YOLO counts a list of names from 0."""
    readings = [one.names if one.numbered else one.resolve_ids(set(), 0) for one in map(read_label_map, maps)]
    if any(names != readings[0] for names in readings):
        raise UserError(f"{' and '.join(map(str, maps))} name different classes. Import each export by itself.")
    if readings and min(readings[0]) != 0:
        raise UserError(
            f"YOLO counts classes from 0, and {maps[0]} from {min(readings[0])}. Number it as the labels do."
        )
    return readings[0] if readings else {}


def _has_keypoints(path: Path) -> bool:
    content = parse_yaml(read_text(path), path) if path.suffix.lower() in (".yaml", ".yml") else None
    return isinstance(content, dict) and "kpt_shape" in content


def _are_poses(lines: list[list[float]]) -> bool:
    """Return whether each line is a box and its keypoints, which would otherwise be read as a polygon.

    A keypoint has a visibility of 0, 1 or 2. Without that, only COCO's 17 points on every line show a pose.
    """
    lengths = {len(values) for values in lines}
    if len(lengths) != 1 or min(lengths) < 13:
        return False
    return {flag for values in lines for flag in values[6::3]} <= {0, 1, 2} or (lengths == {38} and len(lines) > 1)


def _parse_shape(values: list[float], has_keypoints: bool) -> tuple[Corners, int | None] | None:
    """Return a line's box and track id, or None if it is invalid. A polygon or a rotated box is given as points."""
    track = None
    if len(values) % 2 and not has_keypoints:
        *values, last = values
        if not last.is_integer():
            return None
        track = int(last) if 0 <= last < 2**53 else None
    x, y, width, height = values[:4]
    box = xywh_to_xyxy(x - width / 2, y - height / 2, width, height)
    corners = box if len(values) == 4 or has_keypoints else bounding_box(values)
    return None if max(map(abs, corners)) > MAX_COORDINATE else (corners, track)
