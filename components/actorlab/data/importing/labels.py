"""`ParsedLabels`, which every importer returns in its format's own units, and their conversion to a dataset.

The conversion also looks for signs that a whole file was misread, although each row could be right, such as a width
that was taken for a corner. It never guesses: the error says how to state what is meant.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.classes import has_one_action_each
from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.geometry import Corners
from actorlab.data.importing.video_index import VideoIndex
from actorlab.data.tables import BOX, KEYFRAME, empty_table, keyframe_indices, to_frame, to_table
from actorlab.video.probe import VideoInfo
from actorlab.video.source import first_frame_number, frame_step

ORIGIN = ["file", "row", "place"]
SPLIT_NAMES = {"train": "train", "validation": "val", "valid": "val", "val": "val", "test": "test"}

OVERSHOOT = 0.05  # how far past the picture's edge a box that was drawn on it may reach
MAX_OUTSIDE = 0.2  # the share of boxes; tracking benchmarks follow a few people out of the picture
MAX_INVERTED = 0.25  # the share of boxes
MAX_REPEATED_TRACKS = 0.01  # the share of tracked boxes
MAX_FRACTION = 2  # boxes that all end before this are not in pixels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParsedLabels:
    """The labels that an importer has read.

    Each table has `video`, and either `seconds` or `frame`, which counts from 0. `boxes` also has x1, y1, x2 and y2,
    and may have `track`, `actions`, and `ignore` for an ignore region. For messages, the columns `file`, `row` (a line
    number) and `place` (in words) say where a row came from.
    """

    boxes: pd.DataFrame
    keyframes: pd.DataFrame | None = None  # in addition to those that have a box
    classes: Mapping[str, int | None] = field(default_factory=dict)
    exclusive: bool = False  # whether the labelling tool allowed only one action for a person
    in_pixels: bool = True
    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # width and height, if stated
    labelled: Mapping[str, list[str]] = field(default_factory=dict)  # the classes of videos that lack some
    splits: Mapping[str, str] = field(default_factory=dict)
    proposals: pd.DataFrame | None = None
    interval: float = 0  # the default for --interval, in seconds; 0 keeps every keyframe
    problems: list[Problem] = field(default_factory=list)
    first_frame: int = 0  # the number that the file itself gives the first frame
    signed_sizes: bool = False  # whether a box may be dragged in any direction, so that x2 < x1 is valid
    not_corners_advice: str = ""  # if the boxes are assumed to be corners: the fix when they seem not to be
    corners_advice: str = ""  # if the boxes are assumed to have a size: the fix when they seem to be corners


class BoxRecord(NamedTuple):
    """One labelled box, for importers that read their boxes one at a time."""

    video: str
    when: float  # a frame from 0, or seconds
    corners: Corners
    place: str  # where it is in its file
    actions: list[str] | None = None  # None: not labelled
    track: int | None = None
    ignore: bool = False


def records_to_rows(records: Iterable[BoxRecord], when: str) -> pd.DataFrame:
    """Convert records to a table of boxes, whose column of times is called `when`: usually "frame" or "seconds"."""
    rows = pd.DataFrame(records, columns=BoxRecord._fields).rename(columns={"when": when})
    rows[BOX] = np.array(rows.pop("corners").tolist(), float).reshape(-1, 4)
    return rows


def every_frame(counts: Mapping[str, int], video_index: VideoIndex) -> pd.DataFrame:
    """Return the first `counts[video]` frames of each video as keyframes, but no more than the video has."""
    frames = {name: np.arange(min(count, video_index.frame_count(name))) for name, count in counts.items()}
    return table_by_video(frames, "frame")


def table_by_video(values: Mapping[str, np.ndarray], column: str) -> pd.DataFrame:
    """Stack an array for each video into a table of `video` and `column`."""
    videos = np.repeat(np.array(list(values), object), [len(part) for part in values.values()])
    return pd.DataFrame({"video": videos, column: np.concatenate([np.empty(0, int), *values.values()])})


def to_dataset(labels: ParsedLabels, video_index: VideoIndex, source: Path, label_format: str) -> Dataset:
    """Convert labels to seconds and fractions, for the videos that could be read.

    The rows are not validated yet, and keep the columns that say where they came from.
    """
    if not video_index.opened:
        left_out = [
            Problem(name, None, why, "A video was left out", "check that --videos holds a readable copy.")
            for name, why in video_index.left_out.items()
        ]
        no_labels = Problem(
            str(source), None, "no video is labelled", "Nothing to import", "check the file and the format."
        )
        raise_if_problems(
            [*labels.problems, *video_index.problems, *left_out] or [no_labels], f"{source} cannot be imported."
        )
    videos, labels = _videos_table(labels, video_index), _renumber_sampled_frames(labels, video_index)

    def in_seconds(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[rows.video.isin(video_index.opened)].reset_index(drop=True)
        rows = rows.assign(video=rows.video.astype(str), seconds=_seconds(rows, video_index.opened))
        return rows if "file" in rows else rows.assign(file=pd.Categorical([str(source)]).repeat(len(rows)))

    regions = in_seconds(labels.boxes)
    if labels.in_pixels:
        _check_boxes_are_pixels(regions, source)
        sizes = videos.set_index("video").loc[regions.video, ["width", "height"]].to_numpy()
        regions[BOX] = regions[BOX].to_numpy(float) / np.tile(sizes, 2)
    if labels.corners_advice:
        _check_boxes_are_sizes(regions, source, labels.corners_advice)
    if labels.signed_sizes:
        regions[BOX] = _sort_corners(regions[BOX].to_numpy(float))
    if labels.not_corners_advice:
        _check_boxes_are_corners(regions, source, labels.not_corners_advice)
    if labels.in_pixels:
        _check_labelled_size(regions[~regions.video.isin(labels.sizes)], source)
    timed = [regions] if labels.keyframes is None else [regions, in_seconds(labels.keyframes)]
    keyframes = pd.concat([rows.filter([*KEYFRAME, *ORIGIN]).drop_duplicates(KEYFRAME) for rows in timed])
    keyframes = keyframes.dropna(subset=KEYFRAME).drop_duplicates(KEYFRAME, ignore_index=True)
    ignore = regions.ignore.to_numpy(bool) if "ignore" in regions else np.zeros(len(regions), bool)
    boxes = _resolve_repeated_tracks(_cast("boxes", regions[~ignore]), video_index.problems)

    manifest = Manifest(
        sources=(label_format,),
        classes=dict(labels.classes),
        multi_label=not (labels.exclusive and len(labels.classes) > 1 and has_one_action_each(boxes)),
        left_out=video_index.left_out,
    )
    dataset = Dataset(manifest, videos, keyframes, boxes, _cast("ignored", regions[ignore]))
    if labels.proposals is None:
        return dataset
    proposals = in_seconds(labels.proposals)
    on_keyframes = proposals[(keyframe_indices(keyframes, proposals) >= 0) | proposals.seconds.isna()]
    if on_keyframes.empty:
        raise UserError("No proposal is on a labelled keyframe. Use the same video names and times as the labels.")
    log.info("Kept the %d of %d proposals that are on labelled keyframes.", len(on_keyframes), len(labels.proposals))
    return replace(dataset, proposals=_cast("proposals", on_keyframes))


def _videos_table(labels: ParsedLabels, video_index: VideoIndex) -> pd.DataFrame:
    rows = []
    for name, info in sorted(video_index.opened.items()):
        width, height = labels.sizes.get(name, (info.width, info.height))
        if (width - height) * (info.width - info.height) < 0 and np.isclose(
            width / height, info.height / info.width, rtol=0.02
        ):
            found = f"it is {info.width}x{info.height} when upright, but was labelled at {width}x{height}"
            fix = "label it upright, or remove the rotation from the file."
            video_index.problems.append(Problem(str(info.media.path), None, found, "Labels were drawn sideways", fix))
        labelled = labels.labelled.get(name, list(labels.classes))
        path = info.media.path.relative_to(video_index.folder).as_posix()
        rows.append((name, path, width, height, info.media.fps, labels.splits.get(name), labelled))
    columns = ["video", "path", "width", "height", "fps", "split", "labelled"]
    return to_frame(to_table("videos", pd.DataFrame(rows, columns=columns)))


def _renumber_sampled_frames(labels: ParsedLabels, video_index: VideoIndex) -> ParsedLabels:
    """For a folder that holds every nth frame, keep the labels of those frames and number them by position."""
    tables = {name: rows for name in ("boxes", "keyframes") if (rows := getattr(labels, name)) is not None}
    if "frame" not in labels.boxes:
        return labels
    for video in video_index.opened:
        numbers = video_index.picture_numbers(video)
        if frame_step(numbers) == 1:
            continue
        # A folder that begins with 5 and 10 does not show whether it counts from 0, so it counts as the labels do.
        first = numbers[0] if numbers[0] == 0 else first_frame_number(numbers) or labels.first_frame
        frames = pd.Index(numbers) - first
        labelled = np.unique(np.concatenate([rows.frame[rows.video == video] for rows in tables.values()]))
        missing = np.setdiff1d(labelled, frames)
        if len(missing) and labelled.max() + 1 == len(numbers):  # the labels count the pictures already
            continue
        if len(missing) and labelled.max() < len(numbers):
            found = f"it has {len(numbers)} pictures, numbered up to {numbers[-1]}, and the labels end before either"
            fix = "if the labels count the pictures, number the pictures without gaps. If not, give the whole video."
            path, cause = video_index.opened[video].media.path, "It is not clear which frames the labels count"
            video_index.problems.append(Problem(str(path), None, found, cause, fix))
        elif len(missing):
            log.warning("Left out %d labelled frames of %s that its folder has no picture of.", len(missing), video)
        for name, rows in tables.items():
            in_video, position = (rows.video == video).to_numpy(), frames.get_indexer(rows.frame)
            beyond = (rows.frame >= video_index.frame_count(video)).to_numpy()  # these stay, for the checks to report
            rows = rows.assign(frame=np.where(in_video & ~beyond, position, rows.frame))
            tables[name] = rows[~in_video | beyond | (position >= 0)]
    return replace(labels, **tables)


def _seconds(rows: pd.DataFrame, opened: Mapping[str, VideoInfo]) -> np.ndarray:
    if "frame" not in rows:
        return rows.seconds.to_numpy(float).round(6)
    seconds, frames = np.empty(len(rows)), rows.frame.to_numpy(np.int64)
    for name, positions in rows.groupby("video", observed=True).indices.items():
        timeline = opened[name].timeline
        assert timeline, "videos that are labelled by frame are opened by frame"
        seconds[positions] = timeline.start_of(frames[positions])
    return seconds


def _sort_corners(corners: np.ndarray) -> np.ndarray:
    first, second = corners[:, :2], corners[:, 2:]
    return np.hstack([np.minimum(first, second), np.maximum(first, second)])


def _cast(table: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Cast rows to a table's schema, keeping the columns that say where they came from."""
    origin = rows.filter(ORIGIN).reset_index(drop=True)
    return to_frame(to_table(table, rows)).join(origin) if len(rows) else empty_table(table)


def _resolve_repeated_tracks(boxes: pd.DataFrame, problems: list[Problem]) -> pd.DataFrame:
    """Handle tracks with several boxes on a keyframe: rare ones lose their id, and more are added to `problems`."""
    tracked = boxes[boxes.track.notna()]
    repeated = tracked[tracked.duplicated([*KEYFRAME, "track"], keep=False)]
    if repeated.empty:
        return boxes
    if len(repeated) <= MAX_REPEATED_TRACKS * len(tracked):
        log.warning("%d boxes share a person id with another on their keyframe, so the id is dropped.", len(repeated))
        return boxes.assign(track=boxes.track.mask(boxes.index.isin(repeated.index)))
    cause = "One person id has several boxes on a keyframe"
    fix = "correct the times, if these are different moments. If the ids mean nothing, import with --drop-person-ids."
    for box in repeated.reindex(columns=["file", "row", *KEYFRAME, "track"]).itertuples(index=False):
        found = f"person {box.track:.0f} of {box.video} at {box.seconds:g} s"
        problems.append(Problem(box.file, None if pd.isna(box.row) else int(box.row), found, cause, fix))
    return boxes


def _check_boxes_are_corners(boxes: pd.DataFrame, source: Path, advice: str) -> None:
    """Raise if boxes in fractions are often inverted, or fit a point and a size as well as they fit corners.

    Dropping the inverted boxes would keep all the others with the wrong corners.
    """
    point, size = boxes[BOX[:2]].to_numpy(float), boxes[BOX[2:]].to_numpy(float)
    inverted = np.count_nonzero((size <= point).any(axis=1))
    if not inverted:
        return
    fitting = max(
        ((size > 0) & (start >= -OVERSHOOT) & (start + size <= 1 + OVERSHOOT)).all(axis=1).sum()
        for start in (point, point - size / 2)
    )
    if fitting >= max(1, len(boxes) - inverted) or inverted > max(1, MAX_INVERTED * len(boxes)):
        raise UserError(
            f"Read as corners, {inverted} of the {len(boxes)} boxes in {source} are inverted. Their last two numbers "
            f"may be a width and a height, or all four may be in another order. {advice}"
        )


def _check_boxes_are_sizes(boxes: pd.DataFrame, source: Path, advice: str) -> None:
    """Raise if boxes in fractions were read as a corner and a size, but the size looks like the opposite corner.

    In that case every box is valid as two corners, and the supposed size either leaves the picture or grows with the
    position.
    """
    point, end = boxes[BOX[:2]].to_numpy(float), boxes[BOX[2:]].to_numpy(float)
    size = end - point
    if len(boxes) < 2 or not ((size > point) & (size <= 1 + OVERSHOOT)).all():
        return
    too_large = np.count_nonzero((end > 1 + OVERSHOOT).any(axis=1)) > max(1, MAX_OUTSIDE * len(boxes))
    moves = len(boxes) > 2 and np.ptp(point[:, 0]) > OVERSHOOT
    if too_large or (moves and np.std(size[:, 0] - point[:, 0]) < np.std(size[:, 0]) / 2):
        raise UserError(
            f"The last two numbers of each box in {source} look like its bottom right corner, and not like a width "
            f"and a height. {advice}"
        )


def check_boxes_are_centred(numbers: np.ndarray, source: Path, advice: str) -> None:
    """Raise if rows of cx, cy, w and h in fractions often leave the picture, and never would in another layout."""
    point, size = np.hsplit(numbers.reshape(-1, 4), 2)
    outside = np.count_nonzero((np.abs(point - 0.5) + size / 2 > 0.5 + OVERSHOOT).any(axis=1))
    fit_otherwise = (size > point).all() or (point + size <= 1 + OVERSHOOT).all()
    if outside > max(1, MAX_OUTSIDE * len(point)) and fit_otherwise and (point >= 0).all():
        raise UserError(
            f"{outside} of the {len(point)} boxes in {source} leave the picture, so their first two numbers may be a "
            f"corner and not the centre. {advice} If they are centres, clip the boxes to the picture."
        )


def _check_boxes_are_pixels(boxes: pd.DataFrame, source: Path) -> None:
    """Raise if boxes that should be in pixels would all lie in the first pixel or two."""
    if len(boxes) and np.abs(boxes[BOX].to_numpy(float)).max() <= MAX_FRACTION:
        raise UserError(
            f"The boxes in {source} are fractions of the picture, but this format has them in pixels. Multiply them "
            "by the picture's width and height. Text files with a centre and a size can be imported as `yolo`."
        )


def _check_labelled_size(boxes: pd.DataFrame, source: Path) -> None:
    """Raise if many boxes lie past the right or bottom edge, in videos whose labels do not state a size."""
    outside = ((boxes.x1 >= 1) | (boxes.y1 >= 1)).groupby(boxes.video).agg(["sum", "mean"])
    if len(wrong := outside.index[(outside["sum"] > 1) & (outside["mean"] > MAX_OUTSIDE)]):
        raise UserError(
            f"Many boxes in {source} lie outside the picture, in {', '.join(wrong[:5])}, so they may have been drawn "
            "on a larger copy. Give the size of the picture that was labelled, as in `--size 1920x1080`."
        )
