"""Runs an import from parsed labels to files on disk: check, choose keyframes, merge, copy the videos and write."""

import csv
import filecmp
import io
import logging
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.core.progress import progress_bar
from actorlab.data.checks import find_problems, find_schema_problems
from actorlab.data.classes import check_similar_names, rename_classes
from actorlab.data.dataset import MANIFEST, Dataset
from actorlab.data.gaps import DatasetGaps
from actorlab.data.geometry import is_valid_box
from actorlab.data.importing.keyframes import choose_keyframes, labelled_spans, sparsely_drawn_videos
from actorlab.data.importing.labels import ParsedLabels, to_dataset
from actorlab.data.importing.merging import (
    LabelMerge,
    add_origins,
    align_keyframes,
    check_named_classes,
    extend_dataset,
    find_corrected_names,
    rename_in_videos,
)
from actorlab.data.importing.video_index import VideoIndex, canonical_name
from actorlab.data.profile import left_out_notes
from actorlab.data.reading.documents import read_text
from actorlab.data.reading.text_table import SEPARATORS
from actorlab.data.tables import BOX_TABLES, empty_table, keyframe_indices

Copies = dict[Path, Path]  # from a path inside the dataset to the file to copy there

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """The options of `actorlab import` that mean the same for every format."""

    split: str | None
    groups: Path | None
    renames: Mapping[str, str]
    interval: float | None
    start: float | None
    end: float | None
    drop_bad_boxes: bool
    replace: bool


def add_labels(
    labels: ParsedLabels, video_index: VideoIndex, source: Path, label_format: str, options: ImportOptions
) -> list[str]:
    """Add labels and their videos to `video_index.dataset_folder`, and return the lines of a report.

    The dataset is created if it does not exist. Nothing is written unless every check passes.
    """
    out, heading = video_index.dataset_folder, f"{source} cannot be imported, and nothing was written."
    old, new = _load_existing(out), to_dataset(labels, video_index, source, label_format)
    imported_classes, known = new.classes, old.classes if old else []
    if unknown := [name for name in options.renames if name not in (*imported_classes, *known)]:
        raise UserError(f"--rename names {unknown}, but the labels' classes are {imported_classes}.")
    new = _limit_time_range(rename_classes(new, options.renames), options.start, options.end)
    if options.drop_bad_boxes:
        new = _drop_bad_boxes(new)
    timelines = {name: info.timeline for name, info in video_index.opened.items()}
    gaps = DatasetGaps.from_dataset(new, timelines)
    new = gaps.dataset_without_gaps()
    if gaps.rows and new.keyframes.empty:
        raise_if_problems(gaps.problems(any_damage=False), heading)
    durations = {name: info.duration for name, info in video_index.opened.items()}
    problems = [*labels.problems, *video_index.problems]
    raise_if_problems([*problems, *find_problems(new, durations, needs_people=not old and not problems)], heading)

    if options.split:
        new = new.with_video_columns(split=options.split)
    if options.groups:
        group_of = read_groups(options.groups, new.videos.video.tolist())
        new = new.with_video_columns(group=new.videos.video.map(group_of))
    new, copies = _plan_copies(new, old, video_index.folder, out)
    new = add_origins(new, old)
    if old:
        old = _apply_renames(old, new, imported_classes, options.renames)
        new = align_keyframes(new, old, timelines)
    check_similar_names(old.classes if old else [], new.classes, keep_apart=options.renames.values())
    new, combined = _choose_keyframes_and_merge(new, old, labels.interval, options)
    if old:
        raise_if_problems(find_problems(combined, durations), heading)
    write_dataset(combined, copies, out)
    total = f", which now has {combined.summary()}" if old else ""
    return [*left_out_notes(video_index.left_out | gaps.reasons()), f"Imported {new.summary()} into {out}{total}."]


def write_dataset(dataset: Dataset, copies: Copies, folder: Path) -> None:
    """Write a dataset and copy its new videos into `folder`.

    The slow work is done in a scratch folder, so that a failure leaves the dataset as it was. The files are then moved
    in, the manifest last.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    parent = folder if folder.exists() else folder.parent
    with scratch_folder(parent) as scratch:
        with progress_bar("Copying videos", len(copies), "file") as bar:
            for target, source in copies.items():
                (scratch / target).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, scratch / target)
                bar.update()
        dataset.save(scratch)
        for name in [*copies, *(Path(f"{table}.parquet") for table in dataset.tables()), Path(MANIFEST)]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(folder / name)


def read_groups(path: Path, videos: Collection[str]) -> dict[str, str]:
    """Read each video's group from a table of `video,group`. Rows about other videos are skipped.

    Videos of one group come from the same source, and so must share a split.
    """
    text = read_text(path)
    wanted = {canonical_name(video): video for video in videos}
    rows = max((_group_rows(wanted, text, separator) for separator in SEPARATORS), key=len)

    groups: dict[str, str] = {}
    problems = []
    for line, video, group in rows:
        if groups.setdefault(video, group) != group:
            found = f"{video} is in {groups[video]} and in {group}"
            problems.append(Problem(str(path), line, found, "A video has two groups", "keep one row for it."))
    fix = "add a `video,group` row for each, naming the video as the labels do."
    problems += [
        Problem(str(path), None, video, "A video has no group", fix) for video in videos if video not in groups
    ]
    raise_if_problems(problems, "The --groups file does not match the labels.")
    return groups


def _group_rows(wanted: dict[str, str], text: str, separator: str) -> list[tuple[int, str, str]]:
    """Return the (line, video, group) of each row about a wanted video, as read with this separator."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    columns, rows = (0, 1), []
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        titles = [cell.lower() for cell in cells]
        if "video" in titles and "group" in titles:
            columns = titles.index("video"), titles.index("group")
        elif len(cells) > max(columns):
            name, group = canonical_name(cells[columns[0]]), cells[columns[1]]
            if name in wanted and group:
                rows.append((reader.line_num, wanted[name], group))
    return rows


def _load_existing(folder: Path) -> Dataset | None:
    if not (folder / MANIFEST).exists():
        return None
    dataset = Dataset.load(folder)
    raise_if_problems(find_schema_problems(dataset), f"Nothing can be added to {folder}.")
    return dataset


def _limit_time_range(dataset: Dataset, start: float | None, end: float | None) -> Dataset:
    """Use only the part of each video between `start` and `end` seconds."""
    if start is None and end is None:
        return dataset
    inside = dataset.keyframes.seconds.between(start or 0, np.inf if end is None else end)
    if not inside.any():
        raise UserError("No keyframe lies between --start and --end. Widen the range, which is in seconds.")
    if not inside.all():
        log.warning("Left out %d keyframes that are not between --start and --end.", (~inside).sum())
    kept = dataset.keyframes[inside]
    return replace(dataset.with_video_columns(start=start, end=end).at_keyframes(kept), keyframes=kept)


def _drop_bad_boxes(dataset: Dataset) -> Dataset:
    tables = {name: getattr(dataset, name) for name in BOX_TABLES}
    valid = {name: rows[is_valid_box(rows)] for name, rows in tables.items()}
    dropped = sum(len(tables[name]) - len(valid[name]) for name in tables)
    log.warning("Dropped %d boxes that are empty, inverted or wholly outside the picture.", dropped)
    return replace(dataset, **valid)


def _plan_copies(new: Dataset, old: Dataset | None, video_folder: Path, folder: Path) -> tuple[Dataset, Copies]:
    """Give the videos paths inside the dataset, so that it can be versioned and moved, and list the files to copy.

    No existing file is ever replaced.
    """
    inside = video_folder.resolve().is_relative_to(folder.resolve())
    prefix = video_folder.resolve().relative_to(folder.resolve()) if inside else Path("videos")
    path_of = dict(zip(old.videos.video, old.videos.path, strict=True)) if old else {}
    owner_of = {path: name for name, path in path_of.items()}
    paths, copies, problems = [], {}, []
    for name, media in new.media(video_folder).items():
        path = Path(path_of.get(name) or prefix / media.path.relative_to(video_folder))
        paths.append(path.as_posix())
        if (owner := owner_of.get(path.as_posix(), name)) != name:
            found = f"{name} is called {owner} in the dataset"
            fix = "use one name in both imports, or rename the file."
            problems.append(Problem(str(media.path), None, found, "One file has two names", fix))
        for source in media.files():
            target = path / source.name if media.path.is_dir() else path
            if not (folder / target).exists() and not (folder / target).parent.is_file():
                copies[target] = source
            elif not (folder / target).is_file() or not filecmp.cmp(source, folder / target):
                fix = "rename it if it is another video. To replace the dataset's, remove that file first."
                cause = "The dataset has a different video of the same name"
                problems.append(Problem(str(source), None, f"differs from {folder / target}", cause, fix))
    raise_if_problems(problems, f"Nothing was added to {folder}.")
    return new.with_video_columns(path=paths), copies


def _apply_renames(old: Dataset, new: Dataset, imported: list[str], renames: Mapping[str, str]) -> Dataset:
    """Give the existing classes the names that --rename or a corrected label map gives them."""
    check_named_classes(old, new)
    old = rename_classes(old, {name: other for name, other in renames.items() if name not in imported})
    corrected = find_corrected_names(old.of_videos(new.videos.video), new)
    names = {name: other for name, other in corrected.items() if renames.get(other) != other}
    names |= {name: other for name, other in renames.items() if name in old.classes and name not in new.classes}
    return rename_in_videos(old, new.videos.video, names)


def _choose_keyframes_and_merge(
    new: Dataset, old: Dataset | None, default_interval: float, options: ImportOptions
) -> tuple[Dataset, Dataset]:
    """Return the import at its chosen keyframes, and the whole dataset with the import merged in.

    A format that has a default interval lists every frame of the range that it labels.
    """
    keyframes, every_frame = new.keyframes, default_interval > 0
    is_sparse = keyframes.video.isin(sparsely_drawn_videos(new)) if every_frame else keyframes.video.notna()
    undrawn = keyframes[is_sparse & (keyframe_indices(new.boxes, keyframes) < 0) & every_frame]
    choose = partial(
        choose_keyframes,
        new,
        default_interval if options.interval is None else options.interval,
        keep_untracked=options.interval is None,
        undrawn=undrawn,
    )
    if not old:
        return (chosen := choose(required=empty_table("keyframes"))), chosen
    labelled = replace(new, keyframes=keyframes[keyframe_indices(undrawn, keyframes) < 0])
    merge = LabelMerge(
        old.of_videos(new.videos.video), labelled, labelled_spans(keyframes[~is_sparse]), options.replace
    )
    merge = replace(merge, new=choose(required=merge.shared_keyframes()))
    return merge.new, extend_dataset(old, merge)
