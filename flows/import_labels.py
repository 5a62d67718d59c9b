#!/usr/bin/env python3
"""Another tool's labels in, a dataset out."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from actorlab.components.data.adjusting import parse_renames
from actorlab.components.data.importing import ImportOptions, add_labels
from actorlab.components.data.shelf import Shelf
from actorlab.components.data.splits import Split
from actorlab.components.errors import UserError
from actorlab.components.options import options_for
from actorlab.components.platform.versioning import changing_dataset
from actorlab.flows.launch import launch

Format = Literal["ava", "tubes", "cvat", "via", "label-studio", "mot", "hie", "coco", "crowdhuman", "citypersons"]


def _option(text: str, **checks: Any) -> Any:
    return typer.Option(help=text, show_default=False, **checks)


def _file(text: str) -> Any:
    return _option(text, exists=True, dir_okay=False)


def import_labels(
    label_format: Annotated[Format, typer.Argument(metavar="FORMAT", help=", ".join(get_args(Format)))],
    source: Annotated[Path, typer.Argument(exists=True, help="The file of labels; for mot and hie, or a folder.")],
    videos: Annotated[Path, _option("Searched, with its subfolders.", exists=True, file_okay=False)],
    out: Annotated[Path, _option("The dataset to make or add to: `data` in a workspace.", file_okay=False)],
    split: Annotated[str | None, _option("train, val or test. For tubes, which split to keep, from 1.")] = None,
    groups: Annotated[Path | None, _file("A table of video,group. Our splits keep groups whole.")] = None,
    rename: Annotated[list[str] | None, _option("OLD=NEW, for a class. Repeat for more.")] = None,
    interval: Annotated[float | None, _option("Seconds between keyframes; 0 keeps all. Tracks: 1.", min=0)] = None,
    fps: Annotated[float | None, _option("The rate of folders of frames.", min=0.001)] = None,
    start: Annotated[float | None, _option("Use each video only from this second.", min=0)] = None,
    end: Annotated[float | None, _option("Use each video only up to this second.", min=0)] = None,
    replace: Annotated[bool, _option("Discard the labels that the dataset has for these videos.")] = False,
    skip_bad_videos: Annotated[bool, _option("Leave out missing and damaged videos.")] = False,
    drop_bad_boxes: Annotated[bool, _option("Leave out boxes that are empty, inverted or outside.")] = False,
    labels: Annotated[Path | None, _file("ava: the label map.")] = None,
    first_id: Annotated[int | None, _option("ava: the labels' id for the map's first class.")] = None,
    drop_unlisted: Annotated[bool, _option("ava: leave out classes that the map lacks.")] = False,
    time_offset: Annotated[float | None, _option("ava: the labels' time at the start of each video.")] = None,
    exclude: Annotated[Path | None, _file("ava: keyframes to leave out.")] = None,
    proposals: Annotated[Path | None, _file("ava: a detector's boxes, as CSV or a pickle.")] = None,
    actions: Annotated[list[str] | None, _option("cvat, via: an attribute that holds actions, or `label`.")] = None,
    ignore: Annotated[list[str] | None, _option("cvat: a label whose boxes are ignore regions.")] = None,
    stills: Annotated[bool, _option("via: the images are not frames of videos.")] = False,
    label_rate: Annotated[float | None, _option("label-studio: the project's frameRate.", min=0.001, max=1000)] = None,
) -> None:
    """Convert labels and copy their videos into a dataset. Nothing is written unless everything is sound."""
    read = import_module(f"actorlab.components.data.importers.{label_format.replace('-', '_')}").read
    names, side = parse_renames(rename or []), split if split in get_args(Split) else None
    if split and not side and not (split.isdecimal() and label_format == "tubes"):
        raise UserError(f"--split is train, val or test or, for tubes, a number; not {split}.")
    options = options_for(
        read,
        label_format,
        labels=labels,
        first_id=first_id,
        drop_unlisted=drop_unlisted,
        time_offset=time_offset or None,
        exclude=exclude,
        proposals=proposals,
        actions=actions,
        ignore=ignore,
        stills=stills,
        label_rate=label_rate,
        split=int(split) if split and not side else None,
        rename=names if label_format == "hie" else None,
    )
    common = ImportOptions(
        split=side,
        groups=groups,
        renames=names,
        interval=interval,
        start=start,
        end=end,
        drop_bad_boxes=drop_bad_boxes,
        replace=replace,
    )
    shelf = Shelf(videos, out, fps, skip_bad_videos)
    with changing_dataset(out):
        report = add_labels(read(source, shelf, **options), shelf, source, label_format, common)
    print(*report, sep="\n")


if __name__ == "__main__":
    launch(import_labels)
