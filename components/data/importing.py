"""Checking an import, and writing it as a dataset or into one."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from actorlab.components.data import adjusting
from actorlab.components.data.checks.rules import find_problems, find_schema_problems
from actorlab.components.data.dataset import MANIFEST, Dataset
from actorlab.components.data.groups import read_groups
from actorlab.components.data.growing import grown
from actorlab.components.data.labels import Labels, to_dataset
from actorlab.components.data.profile import left_out_notes
from actorlab.components.data.shelf import Shelf
from actorlab.components.data.storing import plan_copies, write_dataset
from actorlab.components.errors import refuse_if_any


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
    out = shelf.dataset_folder
    old = _existing(out)
    dataset = adjusting.renamed(to_dataset(found, shelf, source, label_format), options.renames)
    dataset = adjusting.limited(dataset, options.start, options.end)
    if options.drop_bad_boxes:
        dataset = adjusting.without_bad_boxes(dataset)
    durations = {name: footage.duration for name, footage in shelf.footage.items()}
    problems = [*found.problems, *shelf.problems]
    problems += find_problems(dataset, durations, needs_people=not old and not problems)
    refuse_if_any(problems, f"{source} cannot be imported, and nothing was written.")

    dataset = adjusting.sampled(dataset, found.interval if options.interval is None else options.interval)
    if options.split:
        dataset = adjusting.with_columns(dataset, split=options.split)
    if options.groups:
        group_of = read_groups(options.groups, dataset.videos.video.tolist())
        dataset = adjusting.with_columns(dataset, group=dataset.videos.video.map(group_of))
    dataset, copies = plan_copies(dataset, old, shelf.folder, out)
    whole = grown(old, dataset, options.renames.values()) if old else dataset
    write_dataset(whole, copies, out)
    total = f", which now has {whole.summary()}" if old else ""
    return [*left_out_notes(shelf.left_out), f"Imported {dataset.summary()} into {out}{total}."]


def _existing(folder: Path) -> Dataset | None:
    if not (folder / MANIFEST).exists():
        return None
    dataset = Dataset.load(folder)
    refuse_if_any(find_schema_problems(dataset), f"Nothing can be added to {folder}.")
    return dataset
