"""Label Studio's JSON export of video rectangles."""

import logging
import math
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat

from actorlab.components.data.importers.records import PERSON, Corners, Record, corners_of, glide, to_rows
from actorlab.components.data.labels import Labels, table_by_video
from actorlab.components.data.reading.documents import parse_json, read_text
from actorlab.components.data.shelf import Shelf
from actorlab.components.data.video_files import bare_name
from actorlab.components.errors import Problem, UserError

DEFAULT_RATE = 24
HIGHEST_RATE = 1000
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")

log = logging.getLogger(__name__)


class _Point(BaseModel):
    frame: int
    enabled: bool = True
    x: float
    y: float
    width: float
    height: float
    rotation: float = 0

    @property
    def corners(self) -> Corners:
        return corners_of(self.x / 100, self.y / 100, self.width / 100, self.height / 100)


class _Value(BaseModel):
    labels: list[str] = Field([], validation_alias=AliasChoices("labels", "choices"))
    sequence: list[_Point] = []
    frames: FiniteFloat | None = Field(None, validation_alias=AliasChoices("framesCount", "frameCount"))
    duration: FiniteFloat | None = None


class _Result(BaseModel):
    id: str | int = "?"
    type: str
    value: _Value = _Value()


class _Annotation(BaseModel):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class _Task(BaseModel):
    data: dict[str, object]
    annotations: list[_Annotation] = []


def read(source: Path, shelf: Shelf, label_rate: float | None = None) -> Labels:
    tasks = parse_json(read_text(source), list[_Task], source, "a Label Studio export in the format `JSON`")
    regions = _regions_by_video(tasks, source, shelf)
    shelf.open_by_time({video: _last_moment(results, label_rate) for video, results in regions.items()})
    classes = dict.fromkeys(name for results in regions.values() for one in results for name in one.value.labels)
    classes = {name: None for name in classes if not PERSON.fullmatch(name)}

    records, keyframes, problems = [], {}, []
    for video, footage in shelf.footage.items():
        rate = label_rate or _rate(regions[video])
        frames = math.ceil(footage.duration * rate - 1e-3)
        keyframes[video] = np.arange(frames) / rate
        fix = "draw upright rectangles on the video that is in --videos."
        for track, result in enumerate(regions[video]):
            if any(point.rotation % 360 for point in result.value.sequence):
                problems.append(Problem(str(source), None, f"{video}, region {result.id}", "A box is rotated", fix))
            actions = [name for name in result.value.labels if name in classes] or None
            records += [
                Record(video, (frame - 1) / rate, corners, f"region {result.id}, frame {frame}", actions, track)
                for frame, corners in _each_frame(result.value.sequence, frames)
            ]
    boxes = to_rows(records, "seconds")
    return Labels(
        boxes,
        table_by_video(keyframes, "seconds"),
        classes,
        exclusive=True,
        in_pixels=False,
        interval=1,
        problems=problems,
    )


def _regions_by_video(tasks: list[_Task], source: Path, shelf: Shelf) -> dict[str, list[_Result]]:
    """Of several annotations of a task: the one marked as ground truth, or else the latest."""
    done = [(task, kept) for task in tasks if (kept := [one for one in task.annotations if not one.was_cancelled])]
    if len(done) < len(tasks):
        log.warning("Left out %d tasks that have no annotation, or only cancelled ones.", len(tasks) - len(done))
    names = [_video_name(task, source) for task, _ in done]
    as_uploaded = shelf.candidates(names)
    regions: dict[str, list[_Result]] = {}
    for name, (_, annotations) in zip(names, done, strict=True):
        video = name if as_uploaded[name] else UPLOAD_PREFIX.sub("", name)
        if video in regions:
            raise UserError(f"Two tasks in {source} label a video called {video}. Export only one of them.")
        best = max(reversed(annotations), key=lambda one: (one.ground_truth, one.updated_at or ""))
        regions[video] = [one for one in best.result if one.type == "videorectangle"]
        for other in (one for one in best.result if one.type in ("labels", "choices")):  # given for a region
            for region in (one for one in regions[video] if one.id == other.id):
                region.value.labels = list(dict.fromkeys(region.value.labels + other.value.labels))
    return regions


def _video_name(task: _Task, source: Path) -> str:
    texts = {key: value for key, value in task.data.items() if isinstance(value, str)}
    address = texts.get("video") or next((text for key, text in texts.items() if "video" in key.lower()), None)
    if address is None and len(texts) != 1:
        raise UserError(f"A task in {source} has no `video` in its data, which has: {', '.join(task.data)}.")
    path = re.sub(r"^.*[?&]d=", "", address or next(iter(texts.values()))).partition("?")[0]
    return PurePosixPath(bare_name(unquote(path))).name


def _rate(results: list[_Result]) -> float:
    """Frames are counted at the project's rate, not the video's. The export gives it only to within a frame."""
    for value in (one.value for one in results):
        if value.frames and value.duration and 0 < value.frames / value.duration <= HIGHEST_RATE:
            rough = value.frames / value.duration
            usual = (round(rough) or rough, DEFAULT_RATE, round(rough) / 1.001)
            return next((rate for rate in usual if abs(rate * value.duration - value.frames) <= 1), rough)
    return DEFAULT_RATE


def _last_moment(results: list[_Result], rate: float | None) -> float:
    frames = [point.frame - 1 for one in results for point in one.value.sequence]
    return max(frames, default=0) / (rate or _rate(results))


def _each_frame(sequence: list[_Point], last_frame: int) -> Iterator[tuple[int, Corners]]:
    """An enabled point glides to the next, or holds to the end. A disabled one has its box, and then a gap."""
    points = sorted(sequence, key=lambda point: point.frame)
    for point, following in pairwise([*points, None]):
        assert point is not None
        yield point.frame, point.corners
        until, goal = (following.frame, following.corners) if following else (last_frame + 1, point.corners)
        for frame in range(max(point.frame, 0) + 1, min(until, last_frame + 1) if point.enabled else 0):
            yield frame, glide(point.corners, goal, (frame - point.frame) / (until - point.frame))
