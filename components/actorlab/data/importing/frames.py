"""Labels on pictures: whether they are still images or the frames of videos, and at what times."""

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
CVAT_FRAME = re.compile(r"(.*/)?frame_\d{6}")  # CVAT names the frames of a video so, from 0
FEW_DRAWN = 1 / 4

log = logging.getLogger(__name__)


def split_name(image: str) -> tuple[str, int] | None:
    """The video and the number in a name such as hall_0061 or hall/img_0061. The video is "" if it has none."""
    path = PurePosixPath(image)
    if not (found := NUMBERED.fullmatch(path.name)):
        return None
    folder = path.parent.parent if path.parent.name == FRAMES_FOLDER else path.parent
    video = folder if found["video"] in ("", folder.name) else folder / found["video"]
    return ("" if video == PurePosixPath() else str(video)), int(found["number"])


def place_images(
    images: Sequence[tuple[str, list[str]]],
    video_index: VideoIndex,
    stills: bool = False,
    first_frame: int | None = None,
) -> pd.DataFrame:
    """Open the images, or the videos that they are frames of. The table has a row for each image, in order.

    Each image comes as its name, and the names of its export and the folders around that. The columns are `video`,
    `seconds` and, for frames, `number`.
    """
    names = [name for name, _ in images]
    frames = None if stills else _as_frames(images, video_index, bool(video_index.fps) or first_frame is not None)
    if frames is None:
        return place_stills(names, video_index)
    rate = video_index.fps
    if first_frame is None and not rate and any(map(_is_file, video_index.candidates(set(frames.video)).values())):
        if not all(map(CVAT_FRAME.fullmatch, names)):
            raise UserError(
                f"The labelled images are named like frames of a video, as {names[0]} is. If the numbers "
                "count the video's own frames, import with --first-frame 0 or --first-frame 1. If the frames were "
                "extracted at another rate, give that as --fps. If they are still images, import with --stills."
            )
        log.warning("The images' numbers are read as the video's own frames, from 0. If they are not, give --fps.")
        first_frame = 0
    return place_frames(frames, video_index, int(frames.number.min() > 0) if first_frame is None else first_frame, rate)


def place_stills(images: Collection[str], video_index: VideoIndex) -> pd.DataFrame:
    video_index.open_stills(images)
    return pd.DataFrame({"video": list(images), "seconds": 0.0})


def place_frames(
    frames: pd.DataFrame,
    video_index: VideoIndex,
    first: int,
    rate: float | None = None,
    folder_rates: Mapping[str, float] | None = None,
) -> pd.DataFrame:
    """Open the videos, and add `seconds` to a table of `video` and `number`.

    In a folder of frames, a number is that of a picture's name. In a video file, the numbers count from `first`,
    at `rate` or else frame by frame. A frame that does not exist gets a time outside its video.
    """
    video_index.open_by_frame(frames.video.unique(), folder_rates)
    seconds = np.zeros(len(frames))
    for video, rows in frames.groupby("video").indices.items():
        if (footage := video_index.footage.get(video)) and footage.timeline:
            numbers = frames.number.to_numpy()[rows]
            if pictures := video_index.picture_numbers(video):
                found = pd.Index(pictures).get_indexer(numbers)
                seconds[rows] = footage.timeline.start_of(np.where(found >= 0, found, len(pictures) + numbers))
            else:
                seconds[rows] = (numbers - first) / rate if rate else footage.timeline.start_of(numbers - first)
    return frames.assign(seconds=seconds)


def _looked_at(frames: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Which of a video's listed frames were labelled, given the numbers of those that have a box.

    Tools list every frame of a video. If the boxes are on a few frames that lie apart, the rest were passed over.
    """
    drawn = np.unique(drawn)
    in_runs = np.isin(drawn + 1, drawn) | np.isin(drawn - 1, drawn)
    all_listed = len(frames) == np.ptp(frames) + 1 if len(frames) else False
    if all_listed and 0 < len(drawn) < FEW_DRAWN * len(frames) and in_runs.mean() < 0.5:
        return np.isin(frames, drawn)
    return np.ones(len(frames), bool)


def on_images(boxes: pd.DataFrame, places: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Boxes whose `image` is a row of `places`, moved to that image's video and time; and the keyframes."""
    at = places.loc[boxes.image]
    boxes = boxes.assign(video=at.video.to_numpy(), seconds=at.seconds.to_numpy())
    kept = np.ones(len(places), bool)
    if "number" in places:
        numbers, drawn = places.number.to_numpy(), places.index.isin(at.index)
        for rows in places.groupby("video").indices.values():
            kept[rows] = _looked_at(numbers[rows], numbers[rows][drawn[rows]])
    if not kept.all():
        log.info("The boxes are on single frames, so the %d frames between them are not labelled.", (~kept).sum())
    return boxes, places[kept].filter(["video", "seconds", "file"])


def _as_frames(images: Sequence[tuple[str, list[str]]], video_index: VideoIndex, wanted: bool) -> pd.DataFrame | None:
    """The video and number of each image, or None if the images are better read as stills."""
    parts = [split_name(name) for name, _ in images]
    if not parts or not all(parts):
        return None
    frames = pd.DataFrame(parts, columns=["video", "number"])
    found = video_index.candidates(set(frames.video) - {""})
    homeless = {video: rows for video, rows in frames.groupby("video").indices.items() if not found.get(video)}
    on_disk = video_index.candidates([images[row][0] for rows in homeless.values() for row in rows], stills=True)
    for video, rows in homeless.items():
        folders = {path.absolute().parent for row in rows for path in on_disk[images[row][0]]}
        exports = [tuple(images[row][1]) for row in rows]
        if len(folders) == 1 and len(rows) == len(frames):  # the folder is the video, whatever it is called
            folder = folders.pop()
            frames.loc[rows, "video"] = (folder.parent if folder.name == FRAMES_FOLDER else folder).name
        elif not video and (wanted or not folders):
            named = {export: video_index.named_after(export) for export in set(exports)}
            frames.loc[rows, "video"] = [named[export] for export in exports]
    if wanted or any(map(_is_file, video_index.candidates(set(frames.video) - {""}).values())):
        return frames
    log.info("The images are read as stills. If they are the frames of videos, give their rate as --fps.")
    return None


def _is_file(paths: list[Path]) -> bool:
    return any(path.is_file() for path in paths)


# JOINED: Folders with a small text file for each picture, in which each line is a class and a box.

Line = tuple[int, int, list[float]]  # its number in the file, its class, and the numbers after that


def read_lines(path: Path, form: str, problems: list[Problem]) -> list[Line]:
    """An empty file is a picture with nobody on it. `form` describes a line, for the message about a bad one."""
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
            problems.append(bad_line(path, number, cells, form))
    return lines


def bad_line(path: Path, number: int, cells: Sequence[object], form: str) -> Problem:
    return Problem(str(path), number, " ".join(map(str, cells))[:80], "A line cannot be read", f"write {form}.")
