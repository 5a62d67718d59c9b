"""The formats that `actorlab import` reads."""

import re
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Literal

from actorlab.core.errors import UserError, supported_options
from actorlab.data.importing.labels import ParsedLabels
from actorlab.data.importing.roles import LabelOptions, choose_attributes
from actorlab.data.importing.video_index import VideoIndex
from actorlab.data.reading.archives import LabelFiles

LabelFormat = Literal[
    "ava", "tubes", "cvat", "via", "label-studio", "mot", "hie", "coco", "yolo", "ucf24", "crowdhuman", "citypersons"
]
HAVE_ATTRIBUTES = ("cvat", "via", "label-studio", "coco")


def read_labels(
    label_format: LabelFormat,
    files: LabelFiles,
    video_index: VideoIndex,
    asked: LabelOptions,
    options: Mapping[str, object],
    *,
    size: str | None,
    drop_person_ids: bool,
) -> ParsedLabels:
    """Read the labels, and open their videos. `options` are those that only some formats take."""
    read = import_module(f"actorlab.data.importers.{label_format.replace('-', '_')}").read
    given = supported_options(read, label_format, **options)
    if label_format not in HAVE_ATTRIBUTES:
        choose_attributes(asked, [], files.source)
    sides = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", size or "", re.IGNORECASE)
    if size and not sides:
        raise UserError(f"--size is a width and a height in pixels, such as 1920x1080; not {size}.")

    labels: ParsedLabels = read(files, video_index, asked, **given)
    if sides:
        labels = replace(labels, sizes=dict.fromkeys(video_index.footage, (int(sides[1]), int(sides[2]))))
    return replace(labels, boxes=labels.boxes.assign(track=None)) if drop_person_ids else labels
