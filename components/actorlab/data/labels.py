"""What an importer reads, in its format's own units, and how that becomes a dataset."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError, refuse_if_any
from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.misreadings import (
    refuse_corners,
    refuse_fractions,
    refuse_other_layouts,
    refuse_other_sizes,
    without_repeated_tracks,
)
from actorlab.data.name_lists import flatten
from actorlab.data.shelf import Shelf
from actorlab.data.tables import BOX, KEYFRAME, empty, keyframe_numbers, to_frame, to_table
from actorlab.video.stills import first_frame_number, frame_step
from actorlab.video.survey import Footage

ORIGIN = ["file", "row", "place"]
SPLIT_NAMES = {"train": "train", "validation": "val", "valid": "val", "val": "val", "test": "test"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labels:
    """Each table has `video`, and either `seconds` or `frame`, which counts from 0.

    `boxes` adds the corners and may add `track`, `actions`, and `ignore` for a region. The columns
    `file`, `row` (a line) and `place` (in words) say where a row came from, for messages.
    """

    boxes: pd.DataFrame
    keyframes: pd.DataFrame | None = None  # beyond those that have a box
    classes: Mapping[str, int | None] = field(default_factory=dict)
    exclusive: bool = False  # whether the labelling tool allowed only one action for a person
    in_pixels: bool = True
    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # width and height, where the labels say
    labelled: Mapping[str, list[str]] = field(default_factory=dict)  # where that is not every class
    splits: Mapping[str, str] = field(default_factory=dict)
    proposals: pd.DataFrame | None = None
    interval: float = 0  # between keyframes, unless the user says otherwise
    problems: list[Problem] = field(default_factory=list)
    first_frame: int = 0  # the number that the file itself gives the first frame
    signed_sizes: bool = False  # whether a box may be dragged in any direction, so that x2 < x1 is no fault
    if_not_corners: str = ""  # where nothing says that the boxes are corners: the advice if they seem not to be
    if_corners: str = ""  # where nothing says that the boxes have a width and a height: the same


def every_frame(counts: Mapping[str, int], shelf: Shelf) -> pd.DataFrame:
    """The first `counts[video]` frames of each video, as keyframes; no more than the video has."""
    frames = {name: np.arange(min(count, shelf.frame_count(name))) for name, count in counts.items()}
    return table_by_video(frames, "frame")


def table_by_video(values: Mapping[str, np.ndarray], column: str) -> pd.DataFrame:
    videos = np.repeat(np.array(list(values), object), [len(part) for part in values.values()])
    return pd.DataFrame({"video": videos, column: np.concatenate([np.empty(0, int), *values.values()])})


def to_dataset(labels: Labels, shelf: Shelf, source: Path, label_format: str) -> Dataset:
    """In seconds and fractions, for the videos that could be read. Rows keep their origin, and are unchecked."""
    if not shelf.footage:
        left_out = [
            Problem(name, None, why, "A video was left out", "check --videos.") for name, why in shelf.left_out.items()
        ]
        no_labels = Problem(str(source), None, "no video is labelled", "Nothing to import", "choose another file.")
        refuse_if_any([*labels.problems, *shelf.problems, *left_out] or [no_labels], f"{source} cannot be imported.")
    videos, labels = _videos(labels, shelf), _by_picture(labels, shelf)

    def placed(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[rows.video.isin(shelf.footage)].reset_index(drop=True)
        rows = rows.assign(video=rows.video.astype(str), seconds=_seconds(rows, shelf.footage))
        return rows if "file" in rows else rows.assign(file=pd.Categorical([str(source)]).repeat(len(rows)))

    regions = placed(labels.boxes)
    if labels.in_pixels:
        refuse_fractions(regions, source)
        sizes = videos.set_index("video").loc[regions.video, ["width", "height"]].to_numpy()
        regions[BOX] = regions[BOX].to_numpy(float) / np.tile(sizes, 2)
    if labels.if_corners:
        refuse_corners(regions, source, labels.if_corners)
    if labels.signed_sizes:
        regions[BOX] = _in_order(regions[BOX].to_numpy(float))
    if labels.if_not_corners:
        refuse_other_layouts(regions, source, labels.if_not_corners)
    if labels.in_pixels:
        refuse_other_sizes(regions[~regions.video.isin(labels.sizes)], source)
    moments = [regions] if labels.keyframes is None else [regions, placed(labels.keyframes)]
    keyframes = pd.concat([rows.filter([*KEYFRAME, *ORIGIN]).drop_duplicates(KEYFRAME) for rows in moments])
    keyframes = keyframes.dropna(subset=KEYFRAME).drop_duplicates(KEYFRAME, ignore_index=True)
    ignore = regions.ignore.to_numpy(bool) if "ignore" in regions else np.zeros(len(regions), bool)
    boxes = without_repeated_tracks(_typed("boxes", regions[~ignore]), shelf.problems)

    counts = np.bincount(flatten(boxes.actions)[0], minlength=len(boxes))[boxes.actions.notna()]
    manifest = Manifest(
        sources=(label_format,),
        classes=dict(labels.classes),
        multi_label=not (labels.exclusive and len(labels.classes) > 1 and (counts == 1).all()),
        left_out=shelf.left_out,
    )
    dataset = Dataset(manifest, videos, keyframes, boxes, _typed("ignored", regions[ignore]))
    if labels.proposals is None:
        return dataset
    proposals = placed(labels.proposals)
    on_keyframes = proposals[(keyframe_numbers(keyframes, proposals) >= 0) | proposals.seconds.isna()]
    if on_keyframes.empty:
        raise UserError("No proposal is on a labelled keyframe. They must name videos and times as the labels do.")
    log.info("Kept the %d of %d proposals that are on labelled keyframes.", len(on_keyframes), len(labels.proposals))
    return replace(dataset, proposals=_typed("proposals", on_keyframes))


def _videos(labels: Labels, shelf: Shelf) -> pd.DataFrame:
    rows = []
    for name, footage in sorted(shelf.footage.items()):
        width, height = labels.sizes.get(name, (footage.width, footage.height))
        if (width - height) * (footage.width - footage.height) < 0 and np.isclose(
            width / height, footage.height / footage.width, rtol=0.02
        ):
            found = f"it is {footage.width}x{footage.height} when upright, but was labelled at {width}x{height}"
            fix = "label it upright, or remove the rotation from the file."
            shelf.problems.append(Problem(str(footage.media.path), None, found, "Labels were drawn sideways", fix))
        labelled = labels.labelled.get(name, list(labels.classes))
        path = footage.media.path.relative_to(shelf.folder).as_posix()
        rows.append((name, path, width, height, footage.media.fps, labels.splits.get(name), labelled))
    columns = ["video", "path", "width", "height", "fps", "split", "labelled"]
    return to_frame(to_table("videos", pd.DataFrame(rows, columns=columns)))


def _in_order(corners: np.ndarray) -> np.ndarray:
    first, second = corners[:, :2], corners[:, 2:]
    return np.hstack([np.minimum(first, second), np.maximum(first, second)])


def _by_picture(labels: Labels, shelf: Shelf) -> Labels:
    """Where a folder holds every nth frame: only the labels of those frames, numbered by their place in the folder."""
    tables = {name: rows for name in ("boxes", "keyframes") if (rows := getattr(labels, name)) is not None}
    if "frame" not in labels.boxes:
        return labels
    for video in shelf.footage:
        numbers = shelf.picture_numbers(video)
        if frame_step(numbers) == 1:
            continue
        # A folder that begins with 5 and 10 does not show whether it counts from 0, so it counts as the labels do.
        first = numbers[0] if numbers[0] == 0 else first_frame_number(numbers) or labels.first_frame
        frames = pd.Index(numbers) - first
        labelled = np.unique(np.concatenate([rows.frame[rows.video == video] for rows in tables.values()]))
        lacking = np.setdiff1d(labelled, frames)
        if len(lacking) and labelled.max() + 1 == len(numbers):  # the labels count the pictures already
            continue
        if len(lacking) and labelled.max() < len(numbers):
            found = f"it has {len(numbers)} pictures, numbered up to {numbers[-1]}, and the labels end before either"
            fix = "if they count the pictures, number those without gaps; if the video's frames, give the whole video."
            path, cause = shelf.footage[video].media.path, "It is not clear which frames the labels count"
            shelf.problems.append(Problem(str(path), None, found, cause, fix))
        elif len(lacking):
            log.warning("Left out %d labelled frames of %s that its folder has no picture of.", len(lacking), video)
        for name, rows in tables.items():
            ours, position = (rows.video == video).to_numpy(), frames.get_indexer(rows.frame)
            beyond = (rows.frame >= shelf.frame_count(video)).to_numpy()  # these stay, for the checks to report
            rows = rows.assign(frame=np.where(ours & ~beyond, position, rows.frame))
            tables[name] = rows[~ours | beyond | (position >= 0)]
    return replace(labels, **tables)


def _seconds(rows: pd.DataFrame, footage: Mapping[str, Footage]) -> np.ndarray:
    if "frame" not in rows:
        return rows.seconds.to_numpy(float).round(6)
    seconds, frames = np.empty(len(rows)), rows.frame.to_numpy(np.int64)
    for name, positions in rows.groupby("video", observed=True).indices.items():
        timeline = footage[name].timeline
        assert timeline, "videos that are labelled by frame are opened by frame"
        seconds[positions] = timeline.start_of(frames[positions])
    return seconds


def _typed(table: str, rows: pd.DataFrame) -> pd.DataFrame:
    origin = rows.filter(ORIGIN).reset_index(drop=True)
    return to_frame(to_table(table, rows)).join(origin) if len(rows) else empty(table)
