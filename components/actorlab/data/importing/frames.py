"""Decides whether labelled pictures are still images or frames of videos, and finds their times."""

import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError
from actorlab.data.importing.video_index import FRAMES_FOLDER, VideoIndex
from actorlab.data.reading.documents import read_text

NUMBERED = re.compile(r"(?P<video>.*?)[-_ .]*(?:(?<![^-_ .])(?:frame|img|image)[-_ ]?)?(?P<number>\d{1,15})", re.I)
CVAT_FRAME = re.compile(r"(.*/)?frame_\d{6}")  # how CVAT names the frames of a video, from 0
SPARSE_SHARE = 1 / 4  # with boxes on fewer of its frames than this, a video may be labelled only on those

BoxLine = tuple[int, int, list[float]]  # a line's number, its class id, and the numbers after that

log = logging.getLogger(__name__)


def locate_images(
    images: Sequence[tuple[str, list[str]]],
    video_index: VideoIndex,
    stills: bool = False,
    first_frame: int | None = None,
) -> pd.DataFrame:
    """Open the images, or the videos that they are frames of, and return a row for each image, in order.

    Each image is given as its name, and the names of its export and of the folders around that. The columns are
    `video`, `seconds` and, for frames, `number`.
    """
    names = [name for name, _ in images]
    frames = None if stills else _as_frames(images, video_index, bool(video_index.fps) or first_frame is not None)
    if frames is None:
        return locate_stills(names, video_index)
    rate = video_index.fps
    if first_frame is None and not rate and any(map(_is_file, video_index.candidates(set(frames.video)).values())):
        if not all(map(CVAT_FRAME.fullmatch, names)):
            raise UserError(
                f"The labelled images are named like frames of a video, as {names[0]} is. If the numbers "
                "count the video's own frames, import with --first-frame 0 or --first-frame 1. If the frames were "
                "extracted at another rate, give that as --fps. If they are still images, import with --stills."
            )
        log.warning(
            "The images' numbers are read as the video's own frames, from 0. If they are not, give their rate as --fps."
        )
        first_frame = 0
    return locate_frames(
        frames, video_index, int(frames.number.min() > 0) if first_frame is None else first_frame, rate
    )


def locate_stills(images: Collection[str], video_index: VideoIndex) -> pd.DataFrame:
    """Open still images, and return a keyframe for each."""
    video_index.open_stills(images)
    return pd.DataFrame({"video": list(images), "seconds": 0.0})


def locate_frames(
    frames: pd.DataFrame,
    video_index: VideoIndex,
    first: int,
    rate: float | None = None,
    folder_rates: Mapping[str, float] | None = None,
) -> pd.DataFrame:
    """Open the videos in a table of `video` and `number`, and add `seconds`.

    In a folder of frames, a number is the one in a picture's name. In a video file, the numbers count from `first`, at
    `rate` or else frame by frame. A frame that does not exist gets a time outside its video.
    """
    video_index.open_by_frame(frames.video.unique(), folder_rates)
    seconds = np.zeros(len(frames))
    for video, rows in frames.groupby("video").indices.items():
        if (info := video_index.opened.get(video)) and info.timeline:
            numbers = frames.number.to_numpy()[rows]
            if pictures := video_index.picture_numbers(video):
                found = pd.Index(pictures).get_indexer(numbers)
                seconds[rows] = info.timeline.start_of(np.where(found >= 0, found, len(pictures) + numbers))
            else:
                seconds[rows] = (numbers - first) / rate if rate else info.timeline.start_of(numbers - first)
    return frames.assign(seconds=seconds)


def attach_boxes(boxes: pd.DataFrame, images: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give each box the video and time of its `image`, which is a row of `images`.

    Return the boxes and the keyframes.
    """
    of_box = images.loc[boxes.image]
    boxes = boxes.assign(video=of_box.video.to_numpy(), seconds=of_box.seconds.to_numpy())
    kept = np.ones(len(images), bool)
    if "number" in images:
        numbers, drawn = images.number.to_numpy(), images.index.isin(of_box.index)
        for rows in images.groupby("video").indices.values():
            kept[rows] = _labelled_frames(numbers[rows], numbers[rows][drawn[rows]])
    if not kept.all():
        log.info("The boxes are on single frames, so the %d frames between them are not labelled.", (~kept).sum())
    return boxes, images[kept].filter(["video", "seconds", "file"])


def parse_frame_name(image: str) -> tuple[str, int] | None:
    """Return the video and the number in a name such as hall_0061 or hall/img_0061. The video may be ""."""
    path = PurePosixPath(image)
    if not (found := NUMBERED.fullmatch(path.name)):
        return None
    folder = path.parent.parent if path.parent.name == FRAMES_FOLDER else path.parent
    video = folder if found["video"] in ("", folder.name) else folder / found["video"]
    return ("" if video == PurePosixPath() else str(video)), int(found["number"])


def read_box_lines(path: Path, form: str, problems: list[Problem]) -> list[BoxLine]:
    """Read one picture's text file, which has a class id and a box on each line. An empty file has no people.

    Bad lines are added to `problems`, with `form` as the description of a good one.
    """
    lines = []
    for number, text in enumerate(read_text(path).split("\n") if path.stat().st_size else (), 1):
        if not (cells := re.split(r"[\s,]+", text.partition("#")[0].strip()))[0]:
            continue
        try:
            label, *values = map(float, cells)
            if label < 0 or not label.is_integer() or len(values) < 4 or not math.isfinite(sum(values)):
                raise ValueError(text)
            lines.append((number, int(label), values))
        except ValueError:
            problems.append(bad_line_problem(path, number, cells, form))
    return lines


def bad_line_problem(path: Path, number: int, cells: Sequence[object], form: str) -> Problem:
    """Report a line that does not have the given form."""
    return Problem(str(path), number, " ".join(map(str, cells))[:80], "A line cannot be read", f"write {form}.")


def _labelled_frames(frames: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Return a mask of the listed frames of a video that were labelled, given the numbers of those that have a box.

    Tools list every frame of a video. If the boxes are on a few frames that lie apart, the rest were skipped.
    """
    drawn = np.unique(drawn)
    in_runs = np.isin(drawn + 1, drawn) | np.isin(drawn - 1, drawn)
    all_listed = len(frames) == np.ptp(frames) + 1 if len(frames) else False
    if all_listed and 0 < len(drawn) < SPARSE_SHARE * len(frames) and in_runs.mean() < 0.5:
        return np.isin(frames, drawn)
    return np.ones(len(frames), bool)


def _as_frames(images: Sequence[tuple[str, list[str]]], video_index: VideoIndex, forced: bool) -> pd.DataFrame | None:
    """Return the video and number of each image, or None if the images are better read as stills."""
    parts = [parse_frame_name(name) for name, _ in images]
    if not parts or not all(parts):
        return None
    frames = pd.DataFrame(parts, columns=["video", "number"])
    found = video_index.candidates(set(frames.video) - {""})
    unmatched = {video: rows for video, rows in frames.groupby("video").indices.items() if not found.get(video)}
    on_disk = video_index.candidates([images[row][0] for rows in unmatched.values() for row in rows], stills=True)
    for video, rows in unmatched.items():
        folders = {path.absolute().parent for row in rows for path in on_disk[images[row][0]]}
        exports = [tuple(images[row][1]) for row in rows]
        if len(folders) == 1 and len(rows) == len(frames):  # the folder is the video, whatever it is called
            folder = folders.pop()
            frames.loc[rows, "video"] = (folder.parent if folder.name == FRAMES_FOLDER else folder).name
        elif not video and (forced or not folders):
            named = {export: video_index.infer_video_name(export) for export in set(exports)}
            frames.loc[rows, "video"] = [named[export] for export in exports]
    if forced or any(map(_is_file, video_index.candidates(set(frames.video) - {""}).values())):
        return frames
    log.info("The images are read as stills. If they are the frames of videos, give their rate as --fps.")
    return None


def _is_file(paths: list[Path]) -> bool:
    return any(path.is_file() for path in paths)
