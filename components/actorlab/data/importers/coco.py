"""Imports COCO's instances: people on still images or, if the images have a `video_id`, on the frames of videos."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.geometry import rotated_bounds, xywh_to_xyxy
from actorlab.data.importing.frames import attach_boxes, locate_frames, locate_images, parse_frame_name
from actorlab.data.importing.joining import join_exports
from actorlab.data.importing.labels import BoxRecord, ParsedLabels, records_to_rows
from actorlab.data.importing.roles import (
    PERSON,
    ActionMapper,
    AttributeValues,
    LabelOptions,
    is_object_vocabulary,
    report_unused,
)
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import parse_json, read_text

HAS_ATTRIBUTES = True
CocoId = int | str
CORNERS_ADVICE = "Write each bbox as x, y, width and height. If they are already, set each `area` to width x height."

log = logging.getLogger(__name__)


class CocoImage(BaseModel):
    """An entry of `images`."""

    id: CocoId
    file_name: str = ""
    width: int = 0
    height: int = 0
    labelled: list[str] | None = None  # written by `export-labels`
    video_id: CocoId | None = None
    frame: int | None = Field(None, validation_alias=AliasChoices("frame_index", "mot_frame_id", "frame_id"))


class CocoVideo(BaseModel):
    """An entry of `videos`, which tracking datasets add."""

    id: CocoId
    name: str = Field("", validation_alias=AliasChoices("name", "file_name"))
    fps: PositiveFloat | None = None


class CocoAnnotation(BaseModel):
    """An entry of `annotations`. `bbox` is x, y, width and height in pixels."""

    id: CocoId = "?"
    image_id: CocoId
    category_id: CocoId
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool = False
    ignore: bool = False
    num_keypoints: int | None = None
    # Not part of COCO: tracking datasets, CVAT's exports and our own carry them.
    track_id: CocoId | None = Field(None, validation_alias=AliasChoices("track_id", "instance_id"))
    attributes: Any = None
    action: CocoId | list[CocoId] | None = Field(
        None, validation_alias=AliasChoices("action", "action_id", "action_ids")
    )
    actions: list[str] | None = None

    @property
    def area_fits_size(self) -> bool:
        """Whether `area` confirms that the last two numbers of `bbox` are a width and a height."""
        return self.area is not None and abs(self.bbox[2] * self.bbox[3] - self.area) <= self.area / 100

    @property
    def named_attributes(self) -> dict[str, Any]:
        """The attributes, if they are a mapping as in CVAT's exports. Other datasets keep lists of their own there."""
        return self.attributes if isinstance(self.attributes, dict) else {}

    def attribute_values(self) -> list[tuple[str, str]]:
        """Return the (attribute, value) pairs, except those that CVAT adds to every box."""
        if not self.attributes and self.action is None:
            return []
        given = self.named_attributes if self.action is None else self.named_attributes | {"action": self.action}
        return [
            (name, str(one).lower() if isinstance(one, bool) else str(one).strip())
            for name, value in given.items()
            if name not in ("track_id", "keyframe", "rotation", "occluded")
            for one in (value if isinstance(value, list) else [value])
            if one is not None and one not in ("", "__undefined__")
        ]


class CocoCategory(BaseModel):
    """An entry of `categories`."""

    id: CocoId
    name: str


class CocoFile(BaseModel):
    """A COCO file of instances. `actions` is the list of classes that `export-labels` adds."""

    images: list[CocoImage]
    annotations: list[CocoAnnotation]
    categories: list[CocoCategory]
    videos: list[CocoVideo] = []
    actions: list[str] = []

    @property
    def label_of(self) -> dict[CocoId, str]:
        """The name of each category id."""
        return {category.id: category.name.strip() for category in self.categories}

    @property
    def person_ids(self) -> set[CocoId]:
        """The ids of the categories whose names mean a person."""
        return {number for number, name in self.label_of.items() if PERSON.fullmatch(name)}

    def people(self) -> list[CocoAnnotation]:
        """Return the annotations of people."""
        wanted = self.person_ids
        return [annotation for annotation in self.annotations if annotation.category_id in wanted]


def read(
    files: LabelFiles,
    video_index: VideoIndex,
    options: LabelOptions,
    stills: bool = False,
    first_frame: int | None = None,
) -> ParsedLabels:
    """Read one or more COCO files."""
    exports = {path: _parse(path) for path in files.find(".json")}
    mapper, counts = _action_mapper(exports.values(), options, files.source)
    images = {(path, image.id): image for path, content in exports.items() for image in content.images}
    located = _locate(exports, files, video_index, stills, first_frame).reset_index(drop=True)
    located["file"] = [str(path) for path, _ in images]
    row_of = {key: row for row, key in enumerate(images)}
    # Unless the categories are plainly objects, one that we do not know, such as `fallen`, may be a person.
    uncertain = [] if options.people or is_object_vocabulary(counts) else list(filter(options.may_be_person, counts))

    tables, uncertain_images = [], set()
    for path, content in exports.items():
        label_of, records, rows = content.label_of, [], []
        tracks: dict[object, int] = {}
        for one in content.annotations:
            label, row = label_of[one.category_id], row_of[path, one.image_id]
            if mapper.roles.keeps(label):
                records.append(_record(one, label, mapper, tracks))
                rows.append(row)
            elif label in uncertain:
                uncertain_images.add(row)
        tables.append(records_to_rows(records, "seconds").assign(file=str(path), image=np.array(rows, int)))
    boxes = pd.concat(tables, ignore_index=True)
    uncertain_images -= set(boxes.image)
    skeletons = sum(bool(one.num_keypoints) for content in exports.values() for one in content.annotations)
    report_unused({"images whose only boxes may or may not be people": len(uncertain_images), "skeletons": skeletons})
    video_of = dict(zip(images, located.video, strict=True))
    boxes, keyframes = attach_boxes(boxes, located.drop(index=uncertain_images))
    own_classes = [name for content in exports.values() for name in content.actions]
    own_classes += [name for actions in boxes.actions.dropna() for name in actions] if not own_classes else []
    has_areas = all(one.area_fits_size for content in exports.values() for one in content.annotations)
    labels = ParsedLabels(
        boxes,
        keyframes,
        classes=dict.fromkeys(mapper.classes + own_classes),
        exclusive=mapper.exclusive and bool(mapper.classes),
        labelled={video_of[key]: image.labelled for key, image in images.items() if image.labelled is not None},
        sizes={video_of[key]: (one.width, one.height) for key, one in images.items() if one.width * one.height},
        signed_sizes=True,
        corners_advice="" if has_areas else CORNERS_ADVICE,
    )
    not_categories = labels.classes.keys() - counts.keys()
    return join_exports(labels, {str(path): {*one.label_of.values(), *not_categories} for path, one in exports.items()})


def load_coco_file(source: Path) -> CocoFile:
    """Read and check a COCO file, which must have a category for people."""
    content = _parse(source)
    if not content.person_ids:
        raise UserError(f"{source} has no category called person, only {[one.name for one in content.categories]}.")
    return content


def _parse(source: Path) -> CocoFile:
    content = parse_json(read_text(source), CocoFile, source, "a COCO file of instances")
    images, categories = {image.id for image in content.images}, {category.id for category in content.categories}
    if len(images) < len(content.images):
        raise UserError(f"Two images in {source} have the same id. Give each image its own.")
    problems = [
        Problem(str(source), None, f"annotation {one.id}: {value}", f"Unknown {what}", f"list it under `{listing}`.")
        for one in content.annotations
        for what, listing, value, known in (
            ("image", "images", one.image_id, images),
            ("class", "categories", one.category_id, categories),
        )
        if value not in known
    ]
    raise_if_problems(problems, f"{source} contradicts itself.")
    return content


def _action_mapper(
    exports: Iterable[CocoFile], options: LabelOptions, source: Path
) -> tuple[ActionMapper, dict[str, int]]:
    """Return what the categories and attributes mean, and the number of boxes in each category."""
    counts: Counter[str] = Counter()
    value_counts: Counter[tuple[str, str, str]] = Counter()
    for content in exports:
        label_of = content.label_of
        counts.update(dict.fromkeys(label_of.values(), 0))
        counts.update(label_of[one.category_id] for one in content.annotations)
        value_counts.update(
            (label_of[one.category_id], *pair) for one in content.annotations for pair in one.attribute_values()
        )
    values_of: dict[str, AttributeValues] = {}
    for label, name, value in sorted(value_counts):
        values_of.setdefault(label, {}).setdefault(name, []).append(value)
    mapper = ActionMapper(counts, values_of, options, source, are_categories=True)
    if not mapper.roles.people:
        raise UserError(
            f"{source} has no category called person, only {list(counts)}. Give --people for each category of people."
        )
    mapper.report_unused(value_counts)
    return mapper, counts


def _record(annotation: CocoAnnotation, label: str, mapper: ActionMapper, tracks: dict[object, int]) -> BoxRecord:
    """Convert an annotation. `tracks` collects numbers for the track ids that are names."""
    track = annotation.named_attributes.get("track_id") if annotation.track_id is None else annotation.track_id
    if track is not None and not isinstance(track, int):
        track = tracks.setdefault(str(track), len(tracks))
    angle = annotation.named_attributes.get("rotation")
    return BoxRecord(
        "",
        0,
        rotated_bounds(xywh_to_xyxy(*annotation.bbox), angle if isinstance(angle, int | float) else 0),
        f"annotation {annotation.id}",
        mapper.actions_of(label, annotation.attribute_values()) if annotation.actions is None else annotation.actions,
        track if track is not None and 0 <= track < 2**53 else None,
        annotation.iscrowd or annotation.ignore or label in mapper.roles.regions,
    )


def _locate(
    exports: Mapping[Path, CocoFile], files: LabelFiles, video_index: VideoIndex, stills: bool, first_frame: int | None
) -> pd.DataFrame:
    """Open the images or their videos, and return the video and time of each image, in order."""
    if not stills and all(image.video_id is not None for one in exports.values() for image in one.images):
        frames = pd.concat(_frames(content, path) for path, content in exports.items())
        found = video_index.candidates(set(frames.video))
        rates = frames.dropna(subset="fps").groupby("video").fps.first().to_dict()
        is_file = frames.video.isin([video for video, paths in found.items() if any(map(Path.is_file, paths))])
        if video_index.fps or rates or is_file.any() or not any(found.values()):
            first = _infer_first_frame(frames[is_file], files.source) if first_frame is None else first_frame
            numbers = frames.frame.where(is_file, frames.picture.fillna(frames.frame)).astype(int)
            return locate_frames(frames.assign(number=numbers), video_index, first, folder_rates=rates)
        log.warning("The videos' rate is not given, so their frames are read as stills. To join them, give --fps.")
        stills = True
    names = {path: [canonical_name(image.file_name) for image in content.images] for path, content in exports.items()}
    if twice := [path for path, some in names.items() if len(set(some)) < len(some)]:
        raise UserError(f"Two images in {twice[0]} have the same file_name, apart from its extension. Rename one.")
    images = [(name, files.enclosing_names(path)) for path, some in names.items() for name in some]
    return locate_images(images, video_index, stills, first_frame)


def _infer_first_frame(frames: pd.DataFrame, source: Path) -> int:
    """Infer whether frames count from 0 or from 1. Only labels at the start of a video show which."""
    if frames.frame.min() > 1 and not frames.shifted.all():
        raise UserError(f"The frames in {source} may count from 0 or from 1. Import with --first-frame 0 or 1.")
    return int(frames.frame.min() > 0)


def _frames(content: CocoFile, source: Path) -> pd.DataFrame:
    """Return each image's `video`, that video's `fps`, its `frame`, and the number in its name as `picture`.

    An image is `shifted` if that number is above its frame_id, as when names count from 1 and ids from 0.
    """
    videos: dict[CocoId | None, CocoVideo] = {video.id: video for video in content.videos}
    rows = []
    for image in content.images:
        video = videos.get(image.video_id)
        in_name, picture = parse_frame_name(canonical_name(image.file_name)) or ("", None)
        if image.frame is None and picture is None:
            raise UserError(f"Image {image.id} in {source} has a video_id, but no frame_id or number in its name.")
        name = canonical_name(video.name) if video and video.name else in_name or str(image.video_id)
        rows.append((name, video and video.fps, picture if image.frame is None else image.frame, picture))
    frames = pd.DataFrame(rows, columns=["video", "fps", "frame", "picture"])
    frames = frames.astype({"fps": float, "picture": float})
    # A split that holds part of a video, or every nth frame of it, often counts its own images in frame_id.
    frames["shifted"] = frames.picture > frames.frame
    if frames.picture.notna().all() and (frames.picture >= frames.frame).all() and not _numbered_across_videos(frames):
        frames["frame"] = frames.picture.astype(int)
    return frames


def _numbered_across_videos(frames: pd.DataFrame) -> bool:
    """Return whether each video's pictures continue the last video's numbers, which then are not frame numbers."""
    spans = frames.groupby("video").picture.agg(["min", "max"]).sort_values("min").to_numpy()
    return len(spans) > 1 and bool((spans[1:, 0] == spans[:-1, 1] + 1).all())
