"""Imports Label Studio's video rectangles, from JSON, JSON-MIN, or the file that a storage gets for each annotation."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, model_validator

from actorlab.core.errors import UserError
from actorlab.data.geometry import Corners, interpolate_box, rotated_bounds, xywh_to_xyxy
from actorlab.data.importing.labels import BoxRecord, ParsedLabels, records_to_rows, table_by_video
from actorlab.data.importing.roles import (
    BOX_ATTRIBUTE,
    FROM_LABELS,
    NO,
    OBJECT,
    YES,
    LabelOptions,
    LabelRoles,
    choose_attributes,
    choose_roles,
    report_unused,
    report_unused_attributes,
)
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_json, parse_objects, read_text
from actorlab.video.media import VIDEO_EXTENSIONS
from actorlab.video.probe import VideoInfo

HAS_ATTRIBUTES = True
DEFAULT_RATE = 24
MAX_RATE = 1000
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
CHOICES = ("choices", "taxonomy")

KIND = "a Label Studio export in the format `JSON` or `JSON-MIN`"
RECTANGLE, TIMELINE = "videorectangle", "timelinelabels"
METADATA_KEYS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}

log = logging.getLogger(__name__)


class _Point(BaseModel):
    frame: int
    time: FiniteFloat | None = None
    enabled: bool = True
    x: float
    y: float
    width: float
    height: float
    rotation: FiniteFloat = 0


class _Range(BaseModel):
    start: int
    end: int


class _Value(BaseModel):
    labels: list[str] = Field([], validation_alias=AliasChoices("labels", "choices", TIMELINE))
    taxonomy: list[list[str]] = []
    sequence: list[_Point] = []
    ranges: list[_Range] = []
    frames: FiniteFloat | None = Field(None, validation_alias=AliasChoices("framesCount", "frameCount"))
    duration: FiniteFloat | None = None

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in (*self.labels, *(path[-1] for path in self.taxonomy if path))]


class _Result(BaseModel):
    id: str | int | None = None
    type: str
    from_name: str = ""
    value: _Value = _Value()

    @model_validator(mode="before")
    @classmethod
    def _only_rectangles_have_points(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("type") != RECTANGLE and isinstance(fields.get("value"), dict):
            return fields | {"value": fields["value"] | {"sequence": []}}
        return fields


class _Annotation(BaseModel):
    result: list[_Result] = []
    was_cancelled: bool = Field(False, validation_alias=AliasChoices("was_cancelled", "skipped"))
    ground_truth: bool = False
    updated_at: str | None = None


class _Task(BaseModel):
    id: str | int | None = None
    data: dict[str, object]
    annotations: list[_Annotation] = Field([], validation_alias=AliasChoices("annotations", "completions"))
    predictions: list[object] = []

    def video_name(self, source: Path) -> str:
        key = _video_key(self.data)
        if key is None:
            raise UserError(f"A task in {source} has no `video` in its data, only: {', '.join(self.data)}.")
        path = re.sub(r"^.*[?&]d=", "", str(self.data[key])).partition("?")[0]
        return PurePosixPath(canonical_name(unquote(path))).name


@dataclass(frozen=True)
class _Region:
    """A rectangle's track, with the labels and choices that were given for it."""

    place: str
    value: _Value
    label: str  # what it is; empty if it has no label
    more_labels: list[str]
    choices: list[tuple[str, str]]  # the name of a control, and what was chosen in it


def read(
    files: LabelFiles, video_index: VideoIndex, options: LabelOptions, label_rate: float | None = None
) -> ParsedLabels:
    """Read one or more exports."""
    unused: Counter[str] = Counter()
    results, origin = _results_by_video(files, video_index, unused)
    regions = {video: _regions(some, options, unused) for video, some in results.items()}
    # A video that is labelled only in ways that we do not read says nothing of who is where.
    regions = {video: some for video, some in regions.items() if some or not results[video]}
    unused["videos that have no rectangles, but other labels"] += len(results) - len(regions)
    report_unused(unused)

    everyone = [region for some in regions.values() for region in some]
    counts = Counter(region.label for region in everyone if region.label)
    roles = choose_roles(counts, options, files.source, noun="rectangles")
    people = [region for region in everyone if not region.label or region.label in roles.people]
    controls = Counter(name for region in people for name, _ in region.choices)
    chosen = choose_attributes(options, controls, files.source)
    if not chosen and not options.actions and (chosen := [one for one in controls if not BOX_ATTRIBUTE.fullmatch(one)]):
        log.info("These choices are read as actions, unless --actions picks others: %s.", ", ".join(chosen))
    report_unused_attributes(controls, chosen)
    actions = {id(region): _actions(region, roles, chosen, options) for region in people}

    stated = {video: label_rate or _stated_rate([one.value for one in some]) for video, some in regions.items()}
    video_index.open_by_time(
        {video: _last_frame(some) / (stated[video] or DEFAULT_RATE) for video, some in regions.items()}
    )
    records, keyframes = [], {}
    for video, info in video_index.opened.items():
        rate = stated[video] or _assumed_rate(video, regions[video], info)
        count = math.ceil(info.duration * rate - 1e-3)
        for number, region in enumerate(regions[video]):
            ignore = region.label in roles.regions
            if id(region) not in actions and not ignore:
                continue
            for frame, corners in _interpolate(region.value.sequence, count, info):
                place = f"{region.place}, frame {frame}"
                records.append(
                    BoxRecord(video, (frame - 1) / rate, corners, place, actions.get(id(region)), number, ignore)
                )
        frames = np.arange(1, count + 1)
        for span in (span for one in results[video] if one.type == TIMELINE for span in one.value.ranges):
            frames = frames[(frames < span.start) | (frames > span.end)]  # those with a box are keyframes anyway
        keyframes[video] = (frames - 1) / rate
    boxes = records_to_rows(records, "seconds")
    return ParsedLabels(
        boxes.assign(file=boxes.video.map(origin)),
        table_by_video(keyframes, "seconds"),
        dict.fromkeys([*roles.classes, *(name for names in actions.values() for name in names or ())]),
        exclusive=True,
        in_pixels=False,
        interval=1,
        signed_sizes=True,
    )


def _read_tasks(path: Path) -> list[_Task]:
    content = parse_json(read_text(path), object, path, KIND)
    items = parse_objects(content if isinstance(content, list) else [content], list[dict[str, Any]], path, KIND)
    return parse_objects(list(map(_as_task, items)), list[_Task], path, KIND)


def _as_task(item: dict[str, Any]) -> dict[str, Any]:
    if isinstance(item.get("data"), dict):
        return item
    if isinstance(item.get("task"), dict):
        return item["task"] | {"annotations": [item]}
    # JSON-MIN has a record for each annotation, in which the task's data and the results lie side by side.
    fields = {key: value for key, value in item.items() if key not in METADATA_KEYS}
    video, results = _video_key(fields), []
    for name, value in fields.items():
        if name != video:
            results += [_as_result(name, one) for one in (value if isinstance(value, list) else [value])]
    done = item.get("annotation_id") or any(one["type"] in (RECTANGLE, TIMELINE) for one in results)
    annotations = [{"result": results, "updated_at": item.get("updated_at")}] if done else []
    return {"id": item.get("id"), "data": fields, "annotations": annotations}


def _as_result(name: str, value: object) -> dict[str, object]:
    if isinstance(value, dict) and ("sequence" in value or "ranges" in value):
        return {"type": RECTANGLE if "sequence" in value else TIMELINE, "from_name": name, "value": value}
    return {"type": f"`{name}`"}


def _video_key(data: dict[str, object]) -> str | None:
    texts = [key for key, value in data.items() if isinstance(value, str)]
    named = [key for key in texts if key == "video"] + [key for key in texts if "video" in key.lower()]
    named += [key for key in texts if PurePosixPath(str(data[key])).suffix.lower() in VIDEO_EXTENSIONS]
    return next(iter(named or texts * (len(texts) == 1)), None)


def _results_by_video(
    files: LabelFiles, video_index: VideoIndex, unused: Counter[str]
) -> tuple[dict[str, list[_Result]], dict[str, str]]:
    """Return each video's results and their file.

    Of several annotations, the ground truth counts, or else the latest.
    """
    tasks = [(path, task) for path in files.find(".json") for task in _read_tasks(path)]
    done = [(path, task) for path, task in tasks if not all(one.was_cancelled for one in task.annotations)]
    unused["tasks that have no annotation, or only cancelled ones"] += len(tasks) - len(done)
    unused["predictions"] += sum(len(task.predictions) for _, task in tasks)
    names = [task.video_name(path) for path, task in done]
    as_uploaded = video_index.candidates(names)
    annotations: dict[str, list[tuple[_Annotation, Path]]] = defaultdict(list)
    task_ids: dict[str, object] = {}
    for name, (path, task) in zip(names, done, strict=True):
        video = name if as_uploaded[name] else UPLOAD_PREFIX.sub("", name)
        if video in task_ids and (task.id is None or task.id != task_ids[video]):
            raise UserError(f"Two tasks in {files.source} label a video called {video}. Import them one at a time.")
        task_ids[video] = task.id
        annotations[video] += [(one, path) for one in task.annotations if not one.was_cancelled]
    unused["earlier annotations of the same videos"] += sum(len(some) - 1 for some in annotations.values())
    best = {
        video: max(reversed(some), key=lambda pair: (pair[0].ground_truth, pair[0].updated_at or ""))
        for video, some in annotations.items()
    }
    return {video: one.result for video, (one, _) in best.items()}, {v: str(path) for v, (_, path) in best.items()}


def _regions(results: list[_Result], options: LabelOptions, unused: Counter[str]) -> list[_Region]:
    """Return the rectangles, each with the labels and choices of the results that share its id."""
    rectangles = [one for one in results if one.type == RECTANGLE and one.value.sequence]
    ids = {one.id for one in rectangles} - {None}
    given: dict[object, list[_Result]] = defaultdict(list)
    for one in results:
        if one.id in ids and one.type in ("labels", *CHOICES):
            given[one.id].append(one)
        elif one.type == RECTANGLE:
            unused["rectangles that have no sequence of frames"] += not one.value.sequence
        else:
            kind = "timeline labels" if one.type == TIMELINE else f"{one.type} results"
            unused.update([f"{kind} {name}" for name in one.value.names] or [kind])

    regions = []
    for number, one in enumerate(rectangles):
        labels = [name for part in (one, *given[one.id]) if part.type not in CHOICES for name in part.value.names]
        # Of several labels, one may say what the rectangle is, and the others what it does.
        objects = [name for name in labels if OBJECT.fullmatch(name) and name not in options.people]
        labels.sort(key=lambda name: (not (options.means_person(name) or name in options.people), name not in objects))
        unused.update(f"second labels {name}" for name in labels[1:] if name in objects)
        more = [name for name in labels[1:] if name not in objects]
        choices = [
            (part.from_name or part.type, name)
            for part in given[one.id]
            if part.type in CHOICES
            for name in part.value.names
        ]
        regions.append(_Region(f"region {one.id or number}", one.value, next(iter(labels), ""), more, choices))
    return regions


def _actions(region: _Region, roles: LabelRoles, chosen: list[str], options: LabelOptions) -> list[str] | None:
    """Return a region's actions, or None if they were not labelled."""
    labels = region.more_labels if not options.actions or FROM_LABELS in options.actions else []
    further = [name for name in labels if not options.means_person(name)]
    # A control that is answered yes or no is one class, under the control's name.
    values = [(control, name) for control, name in region.choices if control in chosen]
    further += [control if name.lower() in YES else name for control, name in values if name.lower() not in NO]
    own = roles.actions_of(region.label)
    return list(dict.fromkeys((own or []) + further)) if further or values else own


def _stated_rate(values: list[_Value]) -> float | None:
    """Infer the project's frame rate, which need not be the video's. The editor writes each time as frame / rate."""
    lengths = [(one.frames, one.duration) for one in values if one.frames and one.duration and one.duration > 0]
    points = [(point.frame, point.time) for one in values for point in one.sequence if point.time]
    frames, duration = lengths[0] if lengths else (0, 0)
    if points:
        numbers, times = np.array(points).T
        # Scripts that write exports often begin at time 0, or round their times.
        estimates = {first: (numbers.max() - first) / times.max() for first in (0, 1)}
        estimates = {first: float(rate) for first, rate in estimates.items() if 0.01 <= rate <= MAX_RATE}
        common = [(first, rate) for first, estimate in estimates.items() for rate in _common_rates(estimate)]
        typed = [(first, round(estimate, 2)) for first, estimate in estimates.items()]
        for readings, tolerance in ((common + typed, 1e-6), ([*common, *estimates.items()], 5.001e-3)):
            fitting = [rate for first, rate in readings if np.abs((numbers - first) / rate - times).max() <= tolerance]
            if fitting:
                return min(fitting, key=lambda rate: abs(rate * duration - frames) > 1)
    return _rate_of_length(frames, duration) if lengths else None


def _assumed_rate(video: str, regions: list[_Region], info: VideoInfo) -> float:
    counts = [region.value.frames for region in regions if region.value.frames]
    if counts and (rate := _rate_of_length(counts[0], info.duration)):
        return rate
    if regions:
        log.warning(
            "The export gives no frame rate for %s, so %d is assumed. Set another with --label-rate.",
            video,
            DEFAULT_RATE,
        )
    return DEFAULT_RATE


def _rate_of_length(frames: float, duration: float) -> float | None:
    """Infer a rate from a length in frames and in seconds, which gives it only to within a frame."""
    if not 0 < (estimate := frames / duration) <= MAX_RATE:
        return None
    closest = min([*_common_rates(estimate), DEFAULT_RATE], key=lambda rate: round(abs(rate * duration - frames), 3))
    return closest if abs(closest * duration - frames) <= 1 else estimate


def _common_rates(estimate: float) -> list[float]:
    """Return the nearest integer rate and its NTSC variants as people write them: 30, 29.97 and 30000/1001."""
    slowed = max(1, round(estimate * 1.001)) / 1.001
    return [max(1, round(estimate)), round(slowed, 2), round(slowed, 3), slowed]


def _last_frame(regions: list[_Region]) -> int:
    return max((point.frame - 1 for region in regions for point in region.value.sequence), default=0)


def _interpolate(sequence: list[_Point], last_frame: int, info: VideoInfo) -> Iterator[tuple[int, Corners]]:
    """Yield the box on each frame.

    An enabled point moves to the next or holds to the end; a disabled one starts a gap.
    """
    points = sorted(sequence, key=lambda point: point.frame)
    for point, following in pairwise([*points, None]):
        assert point is not None
        start, end = ([one.x, one.y, one.width, one.height, one.rotation] for one in (point, following or point))
        end[4] = start[4] + (end[4] - start[4] + 180) % 360 - 180  # the shorter way round
        yield point.frame, _corners(start, info)
        until = following.frame if following else last_frame + 1
        for frame in range(max(point.frame, 0) + 1, min(until, last_frame + 1) if point.enabled else 0):
            yield frame, _corners(interpolate_box(start, end, (frame - point.frame) / (until - point.frame)), info)


def _corners(shape: list[float], info: VideoInfo) -> Corners:
    """Convert a box from percent to fractions. It is rotated about x and y, in the picture's own proportions."""
    x, y, width, height, degrees = shape
    aspect = info.width / info.height if degrees else 1
    x1, y1, x2, y2 = rotated_bounds(xywh_to_xyxy(x * aspect, y, width * aspect, height), degrees, (x * aspect, y))
    return x1 / aspect / 100, y1 / 100, x2 / aspect / 100, y2 / 100
