"""The `import` command."""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from actorlab.core.errors import UserError
from actorlab.data.classes import parse_renames
from actorlab.data.importers import LabelFormat, read_labels
from actorlab.data.importers.ava import Units
from actorlab.data.importing.add import ImportOptions, add_labels
from actorlab.data.importing.roles import LabelOptions
from actorlab.data.importing.video_index import VideoIndex
from actorlab.data.reading.archives import open_label_files
from actorlab.data.splits import Split
from actorlab.runtime.dvc.data import changing_dataset


def _option(text: str, **checks: Any) -> Any:
    return typer.Option(help=text, show_default=False, **checks)


def _file(text: str) -> Any:
    return _option(text, exists=True, dir_okay=False)


def import_labels(
    label_format: Annotated[LabelFormat, typer.Argument(metavar="FORMAT", help=", ".join(get_args(LabelFormat)))],
    source: Annotated[Path, typer.Argument(exists=True, help="A file of labels, a zip, or a folder of them.")],
    videos: Annotated[Path, _option("The folder of videos, with its subfolders.", exists=True, file_okay=False)],
    out: Annotated[Path, _option("The dataset to make or add to: `data` in a workspace.", file_okay=False)],
    split: Annotated[str | None, _option("train, val or test. For tubes, which split to keep, from 1.")] = None,
    groups: Annotated[Path | None, _file("A table of video,group. A group is never split.")] = None,
    people: Annotated[list[str] | None, _option("A label whose boxes are people. Repeat for more.")] = None,
    ignore: Annotated[list[str] | None, _option("A label whose boxes are ignore regions.")] = None,
    actions: Annotated[list[str] | None, _option("An attribute that holds actions, `label` or `none`.")] = None,
    rename: Annotated[list[str] | None, _option("OLD=NEW, for a class. Repeat for more.")] = None,
    interval: Annotated[float | None, _option("Seconds between keyframes (1 for tracks); 0 keeps all.", min=0)] = None,
    fps: Annotated[float | None, _option("The rate at which the numbers of extracted frames count.", min=0.001)] = None,
    start: Annotated[float | None, _option("Use each video only from this second.", min=0)] = None,
    end: Annotated[float | None, _option("Use each video only up to this second.", min=0)] = None,
    replace: Annotated[bool, _option("Discard the labels that the dataset has for these videos.")] = False,
    skip_bad_videos: Annotated[bool, _option("Leave out missing and unreadable videos.")] = False,
    drop_bad_boxes: Annotated[bool, _option("Leave out boxes that are empty, inverted or outside.")] = False,
    drop_person_ids: Annotated[bool, _option("Leave out person and track ids.")] = False,
    size: Annotated[str | None, _option("The size that was labelled, such as 1920x1080, if not the video's.")] = None,
    first_frame: Annotated[int | None, _option("The labels' number for a video's first frame.", min=0)] = None,
    stills: Annotated[bool, _option("cvat, via, coco, yolo: the images are not frames of videos.")] = False,
    labels: Annotated[Path | None, _file("ava, yolo, ucf24: the label map.")] = None,
    first_id: Annotated[int | None, _option("ava, ucf24: the labels' id for the map's first class.")] = None,
    columns: Annotated[str | None, _option("ava, mot: the columns, such as video,frame,x,y,w,h,action.")] = None,
    units: Annotated[Units | None, _option("ava: the units of the boxes.")] = None,
    drop_unlisted: Annotated[bool, _option("ava: leave out classes that the map lacks.")] = False,
    time_offset: Annotated[float | None, _option("ava: the labels' time at the start of each video.")] = None,
    exclude: Annotated[Path | None, _file("ava: keyframes to leave out.")] = None,
    proposals: Annotated[Path | None, _file("ava: a detector's boxes, as CSV or a pickle.")] = None,
    label_rate: Annotated[float | None, _option("label-studio: the project's frameRate.", min=0.001, max=1000)] = None,
) -> None:
    """Convert labels and copy their videos into a dataset. Nothing is written unless everything is valid."""
    names, side = parse_renames(rename or []), split if split in get_args(Split) else None
    if split and not side and not (split.isdecimal() and label_format == "tubes"):
        raise UserError(f"--split is train, val or test or, for tubes, a number; not {split}.")
    asked = LabelOptions(people or (), ignore or (), actions or (), names)
    options = {
        "labels": labels,
        "first_id": first_id,
        "first_frame": first_frame,
        "stills": stills,
        "columns": columns.split(",") if columns else None,
        "units": units,
        "drop_unlisted": drop_unlisted,
        "time_offset": time_offset or None,
        "exclude": exclude,
        "proposals": proposals,
        "label_rate": label_rate,
        "split": int(split) if split and not side else None,
    }
    common = ImportOptions(
        split=side,
        groups=groups,
        renames={old: new for old, new in names.items() if old not in asked.renamed_to_person},
        interval=interval,
        start=start,
        end=end,
        drop_bad_boxes=drop_bad_boxes,
        replace=replace,
    )
    video_index = VideoIndex(videos, out, fps, skip_bad_videos)
    not_labels = [path for path in (out, groups, labels, exclude, proposals) if path]
    with changing_dataset(out), open_label_files(source, not_labels) as files:
        found = read_labels(
            label_format, files, video_index, asked, options, size=size, drop_person_ids=drop_person_ids
        )
        report = add_labels(found, video_index, source, label_format, common)
    print(*report, sep="\n")
