#!/usr/bin/env python3
"""Another tool's labels in, a dataset out."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from actorlab.components.data import adjusting
from actorlab.components.data.checks.rules import find_problems, find_schema_problems
from actorlab.components.data.dataset import MANIFEST, Dataset
from actorlab.components.data.groups import read_groups
from actorlab.components.data.growing import grown
from actorlab.components.data.labels import to_dataset
from actorlab.components.data.profile import left_out_notes
from actorlab.components.data.shelf import Shelf
from actorlab.components.data.splits import Split
from actorlab.components.data.storing import plan_copies, write_dataset
from actorlab.components.errors import UserError, refuse_if_any
from actorlab.components.options import options_for
from actorlab.components.platform.versioning import track_data, workspace_tracking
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
    names, side = _renames(rename or []), split if split in get_args(Split) else None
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
    root, old = workspace_tracking(out), _existing(out)

    shelf = Shelf(videos, out, fps, skip_bad_videos)
    found = read(source, shelf, **options)
    dataset = adjusting.limited(adjusting.renamed(to_dataset(found, shelf, source, label_format), names), start, end)
    if drop_bad_boxes:
        dataset = adjusting.without_bad_boxes(dataset)
    durations = {name: footage.duration for name, footage in shelf.footage.items()}
    problems = [*found.problems, *shelf.problems]
    problems += find_problems(dataset, durations, needs_people=not old and not problems)
    refuse_if_any(problems, f"{source} cannot be imported, and nothing was written.")

    dataset = adjusting.sampled(dataset, found.interval if interval is None else interval)
    if side:
        dataset = adjusting.with_columns(dataset, split=side)
    if groups:
        group_of = read_groups(groups, dataset.videos.video.tolist())
        dataset = adjusting.with_columns(dataset, group=dataset.videos.video.map(group_of))
    dataset, copies = plan_copies(dataset, old, videos, out)
    whole = grown(old, dataset, names.values()) if old else dataset
    write_dataset(whole, copies, out)

    if root:
        track_data(root)
    total = f", which now has {whole.summary()}" if old else ""
    print(*left_out_notes(shelf.left_out), f"Imported {dataset.summary()} into {out}{total}.", sep="\n")


def _renames(pairs: list[str]) -> dict[str, str]:
    names = {old.strip(): new.strip() for old, _, new in (pair.partition("=") for pair in pairs)}
    if not all(names) or not all(names.values()):
        raise UserError('Write each --rename as "OLD=NEW".')
    return names


def _existing(folder: Path) -> Dataset | None:
    if not (folder / MANIFEST).exists():
        return None
    dataset = Dataset.load(folder)
    refuse_if_any(find_schema_problems(dataset), f"Nothing can be added to {folder}.")
    return dataset


if __name__ == "__main__":
    launch(import_labels)
