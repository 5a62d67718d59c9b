"""Imports UCF24's text files as YOWO reads them, with a folder for each video and a file for each frame."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError
from actorlab.data.importing.frames import bad_line_problem, locate_frames, parse_frame_name, read_box_lines
from actorlab.data.importing.labels import BoxRecord, ParsedLabels, records_to_rows
from actorlab.data.importing.roles import LabelOptions, keep_people, report_unused
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import read_text
from actorlab.data.reading.label_maps import resolve_classes
from actorlab.data.tables import BOX

LINE_FORM = "a class id, and then x1, y1, x2 and y2 in pixels"
SPLIT_FILES = {"trainlist.txt": "train", "testlist.txt": "test"}
SPLIT_LIST = re.compile(r"(train|test)list\d+")
FLATTENED = re.compile(r"(\w+?)_(v_\1_.*)")  # Diving_v_Diving_g01_c01_00001, as YOWO has its ground truth


def read(
    files: LabelFiles,
    video_index: VideoIndex,
    options: LabelOptions,
    labels: Path | None = None,
    first_id: int | None = None,
    first_frame: int | None = None,
) -> ParsedLabels:
    """Read the labels. The keyframes are the frames that have a file."""
    texts = files.find(".txt")
    named = {path: frame for path in texts if (frame := _parse_path(path, files))}
    if not named:
        raise UserError(f"{files.source} should hold a folder for each video, with files such as 00001.txt.")
    others = [path for path in texts if path not in named and path.name not in SPLIT_FILES]
    report_unused({"text files that are not named by a frame's number": len(others)})
    paths, frames = list(named), pd.DataFrame(named.values(), columns=["video", "number"])
    first = int(frames.number.min() > 0) if first_frame is None else first_frame
    keyframes = locate_frames(frames, video_index, first).assign(file=list(map(str, paths)))

    problems: list[Problem] = []
    lines = [(row, *line) for row, path in enumerate(paths) for line in read_box_lines(path, LINE_FORM, problems)]
    folders = [video.rpartition("/")[0] for video in frames.video]
    used = sorted({(class_id, folders[row]) for row, _, class_id, _ in lines})
    classes, position = _classes(used, labels, first_id)
    names, records, numbers = list(classes), [], []
    for row, number, class_id, values in lines:
        if len(values) != 4:
            problems.append(bad_line_problem(paths[row], number, [class_id, *values], LINE_FORM))
        elif str(class_id) not in position:
            fix = "use the full label map, or say where the ids start with --first-id."
            problems.append(Problem(str(paths[row]), number, f"class {class_id}", "Unknown class", fix))
        else:
            records.append(BoxRecord("", row, values, f"class {class_id}", [names[position[str(class_id)]]]))
            numbers.append(number)
    boxes = records_to_rows(records, "image").astype({"image": int}).assign(row=np.array(numbers, int))
    boxes = boxes.drop(columns="video").join(keyframes[["video", "seconds", "file"]], on="image")
    parsed = ParsedLabels(
        _group_people(boxes),
        keyframes,
        classes,
        exclusive=True,
        splits=_splits(texts, set(frames.video)),
        problems=problems,
        not_corners_advice=f"Write each line as {LINE_FORM}.",
    )
    return keep_people(parsed, options, files.source)


def _parse_path(path: Path, files: LabelFiles) -> tuple[str, int] | None:
    """Return the video and the frame number in a path such as labels/Diving/v_Diving_g01_c01/00001.txt."""
    folders = [part.removesuffix(".zip") for part in files.relative[path].parent.parts if part != "labels"]
    flat = FLATTENED.fullmatch(path.stem)
    found = parse_frame_name(f"{flat[1]}/{flat[2]}" if flat else canonical_name("/".join([*folders[-2:], path.stem])))
    if not found or SPLIT_LIST.fullmatch(path.stem):
        return None
    return found[0] or canonical_name(files.enclosing_names(path)[1]), found[1]


def _classes(
    used: list[tuple[int, str]], labels: Path | None, first_id: int | None
) -> tuple[dict[str, int | None], dict[str, int]]:
    """Resolve the classes.

    Without a label map, the folders above the videos name them, if each has one class of its own.
    """
    ids, folders = (list(dict.fromkeys(column)) for column in zip(*used, strict=True)) if used else ([], [])
    if not labels and first_id is None and len(used) == len(ids) == len(folders) > 1 and all(folders):
        return {folder: class_id for class_id, folder in used}, {str(one): n for n, one in enumerate(ids)}
    return resolve_classes(list(map(str, ids)), labels, first_id)


def _group_people(boxes: pd.DataFrame) -> pd.DataFrame:
    """Join the lines of a file that have the same box into one person with several actions."""
    key = ["image", *BOX]
    if not boxes.duplicated(key).any():
        return boxes
    actions = boxes.groupby(key, sort=False, dropna=False).actions.agg(lambda some: sorted({one[0] for one in some}))
    return boxes.drop_duplicates(key).assign(actions=actions.to_numpy())


def _splits(texts: list[Path], videos: set[str]) -> dict[str, str]:
    """Read the splits from the lists beside the labels, which name either the videos or the files of their frames."""
    by_name = {video.rpartition("/")[2]: video for video in videos}
    splits = {}
    for path in texts:
        for line in read_text(path).split() if path.name in SPLIT_FILES else ():
            if video := next((by_name[part] for part in reversed(line.split("/")) if part in by_name), None):
                splits[video] = SPLIT_FILES[path.name]
    return splits
