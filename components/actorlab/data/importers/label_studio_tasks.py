"""The tasks in Label Studio's exports: JSON, JSON-MIN, or the file that a storage gets for each annotation."""

import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, model_validator

from actorlab.core.errors import UserError
from actorlab.data.reading.documents import parse_json, parse_objects, read_text
from actorlab.data.video_files import bare_name
from actorlab.video.media import VIDEO_EXTENSIONS

KIND = "a Label Studio export in the format `JSON` or `JSON-MIN`"
RECTANGLE, TIMELINE = "videorectangle", "timelinelabels"
BOOKKEEPING = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}


class Point(BaseModel):
    frame: int
    time: FiniteFloat | None = None
    enabled: bool = True
    x: float
    y: float
    width: float
    height: float
    rotation: FiniteFloat = 0


class Range(BaseModel):
    start: int
    end: int


class Value(BaseModel):
    labels: list[str] = Field([], validation_alias=AliasChoices("labels", "choices", TIMELINE))
    taxonomy: list[list[str]] = []
    sequence: list[Point] = []
    ranges: list[Range] = []
    frames: FiniteFloat | None = Field(None, validation_alias=AliasChoices("framesCount", "frameCount"))
    duration: FiniteFloat | None = None

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in (*self.labels, *(path[-1] for path in self.taxonomy if path))]


class Result(BaseModel):
    id: str | int | None = None
    type: str
    from_name: str = ""
    value: Value = Value()

    @model_validator(mode="before")
    @classmethod
    def _only_rectangles_have_points(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("type") != RECTANGLE and isinstance(fields.get("value"), dict):
            return fields | {"value": fields["value"] | {"sequence": []}}
        return fields


class Annotation(BaseModel):
    result: list[Result] = []
    was_cancelled: bool = Field(False, validation_alias=AliasChoices("was_cancelled", "skipped"))
    ground_truth: bool = False
    updated_at: str | None = None


class Task(BaseModel):
    id: str | int | None = None
    data: dict[str, object]
    annotations: list[Annotation] = Field([], validation_alias=AliasChoices("annotations", "completions"))
    predictions: list[object] = []

    def video_name(self, source: Path) -> str:
        key = _video_key(self.data)
        if key is None:
            raise UserError(f"A task in {source} has no `video` in its data, which has: {', '.join(self.data)}.")
        path = re.sub(r"^.*[?&]d=", "", str(self.data[key])).partition("?")[0]
        return PurePosixPath(bare_name(unquote(path))).name


def read_tasks(path: Path) -> list[Task]:
    content = parse_json(read_text(path), object, path, KIND)
    items = parse_objects(content if isinstance(content, list) else [content], list[dict[str, Any]], path, KIND)
    return parse_objects(list(map(_as_task, items)), list[Task], path, KIND)


def _as_task(item: dict[str, Any]) -> dict[str, Any]:
    if isinstance(item.get("data"), dict):
        return item
    if isinstance(item.get("task"), dict):
        return item["task"] | {"annotations": [item]}
    # JSON-MIN has a record for each annotation, in which the task's data and the results lie side by side.
    fields = {key: value for key, value in item.items() if key not in BOOKKEEPING}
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
