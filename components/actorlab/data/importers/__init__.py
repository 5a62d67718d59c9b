"""The label formats that `actorlab import` reads, with one module for each.

To add a format, write a module in this package and add its name to `LabelFormat` (a hyphen there is an underscore in
the module's name). The module defines

    def read(files: LabelFiles, video_index: VideoIndex, options: LabelOptions) -> ParsedLabels

`read` opens the labelled videos through `video_index`, and returns the labels in the format's own units. Any further
parameters receive the command's options of the same name, and other format-specific options are refused. A module sets
`HAS_ATTRIBUTES = True` if --actions can name attributes in its files. `citypersons` is a short example.
"""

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
    "ava",
    "tubes",
    "cvat",
    "via",
    "label-studio",
    "mot",
    "hie",
    "coco",
    "yolo",
    "ucf24",
    "crowdhuman",
    "citypersons",
]


def read_labels(
    label_format: LabelFormat,
    files: LabelFiles,
    video_index: VideoIndex,
    options: LabelOptions,
    format_options: Mapping[str, object],
    *,
    size: str | None,
    drop_person_ids: bool,
) -> ParsedLabels:
    """Read the labels with their format's importer, and open their videos.

    `format_options` are the command's options that only some formats take.
    """
    # Only the chosen importer is loaded, because some need libraries that are slow to import.
    importer = import_module(f"{__name__}.{label_format.replace('-', '_')}")
    given = supported_options(importer.read, label_format, **format_options)
    if not getattr(importer, "HAS_ATTRIBUTES", False):
        choose_attributes(options, [], files.source)  # raises if --actions names an attribute
    sides = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", size or "", re.IGNORECASE)
    if size and not sides:
        raise UserError(f"--size must be a width and a height in pixels, such as 1920x1080, but got {size}.")

    labels: ParsedLabels = importer.read(files, video_index, options, **given)
    if sides:
        labels = replace(labels, sizes=dict.fromkeys(video_index.opened, (int(sides[1]), int(sides[2]))))
    return replace(labels, boxes=labels.boxes.assign(track=None)) if drop_person_ids else labels
