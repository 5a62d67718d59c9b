"""Checking an import, and writing it as a dataset or into one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from actorlab.core.errors import UserError, refuse_if_any
from actorlab.data import adjusting, growing
from actorlab.data.checks.rules import find_problems, find_schema_problems
from actorlab.data.classes import refuse_lookalikes, renamed
from actorlab.data.dataset import MANIFEST, Dataset
from actorlab.data.gaps import DatasetGaps
from actorlab.data.groups import read_groups
from actorlab.data.labels import Labels, to_dataset
from actorlab.data.merging import Merge, aligned
from actorlab.data.profile import left_out_notes
from actorlab.data.shelf import Shelf
from actorlab.data.storing import plan_copies, write_dataset
from actorlab.data.tables import empty, keyframe_numbers
from actorlab.data.thinning import choose_keyframes, labelled_spans, videos_of_single_frames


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


def add_labels(found: Labels, shelf: Shelf, source: Path, label_format: str, options: ImportOptions) -> list[str]:
    """Write the labels and their videos to `shelf.dataset_folder`, and return the lines that report it."""
    out, heading = shelf.dataset_folder, f"{source} cannot be imported, and nothing was written."
    old, new = _existing(out), to_dataset(found, shelf, source, label_format)
    in_labels, known = new.classes, old.classes if old else []
    if unknown := [name for name in options.renames if name not in (*in_labels, *known)]:
        raise UserError(f"--rename names {unknown}, but the labels' classes are {in_labels}.")
    new = adjusting.limited(renamed(new, options.renames), options.start, options.end)
    if options.drop_bad_boxes:
        new = adjusting.without_bad_boxes(new)
    timelines = {name: footage.timeline for name, footage in shelf.footage.items()}
    gaps = DatasetGaps.of(new, timelines)
    new = gaps.removed()
    if gaps.rows and new.keyframes.empty:
        refuse_if_any(gaps.problems(any_damage=False), heading)
    durations = {name: footage.duration for name, footage in shelf.footage.items()}
    problems = [*found.problems, *shelf.problems]
    refuse_if_any([*problems, *find_problems(new, durations, needs_people=not old and not problems)], heading)

    if options.split:
        new = adjusting.with_columns(new, split=options.split)
    if options.groups:
        group_of = read_groups(options.groups, new.videos.video.tolist())
        new = adjusting.with_columns(new, group=new.videos.video.map(group_of))
    new, copies = plan_copies(new, old, shelf.folder, out)
    new = growing.with_origins(new, old)
    if old:
        old = _following_renames(old, new, in_labels, options.renames)
        new = aligned(new, old, timelines)
    refuse_lookalikes(old.classes if old else [], new.classes, apart=options.renames.values())
    new, whole = _thinned_and_merged(new, old, found.interval, options)
    if old:
        refuse_if_any(find_problems(whole, durations), heading)
    write_dataset(whole, copies, out)
    total = f", which now has {whole.summary()}" if old else ""
    return [*left_out_notes(shelf.left_out | gaps.reasons()), f"Imported {new.summary()} into {out}{total}."]


def _following_renames(old: Dataset, new: Dataset, in_labels: list[str], renames: Mapping[str, str]) -> Dataset:
    """Give the dataset's classes the names that --rename or a corrected label map gives them."""
    growing.refuse_bare_ids(old, new)
    old = renamed(old, {name: other for name, other in renames.items() if name not in in_labels})
    corrected = growing.corrected_names(old.of_videos(new.videos.video), new)
    names = {name: other for name, other in corrected.items() if renames.get(other) != other}
    names |= {name: other for name, other in renames.items() if name in old.classes and name not in new.classes}
    return growing.renamed_in(old, new.videos.video, names)


def _thinned_and_merged(
    new: Dataset, old: Dataset | None, usual_interval: float, options: ImportOptions
) -> tuple[Dataset, Dataset]:
    """The import's keyframes, and the whole dataset. A format with a usual interval lists every frame of its range."""
    keyframes, every_frame = new.keyframes, usual_interval > 0
    is_sparse = keyframes.video.isin(videos_of_single_frames(new)) if every_frame else keyframes.video.notna()
    undrawn = keyframes[is_sparse & (keyframe_numbers(new.boxes, keyframes) < 0) & every_frame]
    thin = partial(
        choose_keyframes,
        new,
        usual_interval if options.interval is None else options.interval,
        keep_untracked=options.interval is None,
        undrawn=undrawn,
    )
    if not old:
        return (thinned := thin(required=empty("keyframes"))), thinned
    labelled = replace(new, keyframes=keyframes[keyframe_numbers(undrawn, keyframes) < 0])
    merge = Merge(old.of_videos(new.videos.video), labelled, labelled_spans(keyframes[~is_sparse]), options.replace)
    merge = replace(merge, new=thin(required=merge.shared_keyframes()))
    return merge.new, growing.grown(old, merge)


def _existing(folder: Path) -> Dataset | None:
    if not (folder / MANIFEST).exists():
        return None
    dataset = Dataset.load(folder)
    refuse_if_any(find_schema_problems(dataset), f"Nothing can be added to {folder}.")
    return dataset
