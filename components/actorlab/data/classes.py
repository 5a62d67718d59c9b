"""Renaming, joining and removing a dataset's classes."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError
from actorlab.data.dataset import Dataset
from actorlab.data.tables import flatten_names, gather_names


def rename_classes(dataset: Dataset, names: Mapping[str, str | None]) -> Dataset:
    """Rename classes, or remove those whose new name is None. Classes that get the same name are joined."""
    if not names:
        return dataset
    classes = renamed_ids(dataset.manifest.classes, names)
    new_number = pd.Index(list(classes)).get_indexer([names.get(name, name) for name in dataset.classes])

    def convert(rows: pd.DataFrame, column: str) -> pd.DataFrame:
        positions, old = flatten_names(rows[column])
        numbers = np.append(new_number, -1)[old.set_categories(dataset.classes).codes]
        kept = numbers >= 0
        lists = gather_names(positions[kept], numbers[kept], list(classes), rows[column].isna().to_numpy())
        return rows.assign(**{column: lists.set_axis(rows.index)})

    converted = replace(
        dataset,
        videos=convert(dataset.videos, "labelled"),
        partial=convert(dataset.partial, "labelled"),
        boxes=convert(dataset.boxes, "actions"),
    )
    multi_label = dataset.manifest.multi_label or len(classes) < 2 or not has_one_action_each(converted.boxes)
    return converted.with_manifest(classes=classes, multi_label=multi_label)


def renamed_ids(source: Mapping[str, int | None], names: Mapping[str, str | None]) -> dict[str, int | None]:
    """Return a manifest's classes after renaming. Each keeps its id, and a joined class has the first of its ids."""
    first_of: dict[str, str] = {}
    for name in source:
        if (new_name := names.get(name, name)) is not None:
            first_of.setdefault(new_name, name)
    classes = {name: source[first] for name, first in first_of.items()}
    ids = {name: class_ids(source)[first] for name, first in first_of.items()}
    return classes if class_ids(classes) == ids else {**ids}  # make the ids explicit if they would move


def parse_renames(pairs: list[str]) -> dict[str, str]:
    """Parse the OLD=NEW values of --rename."""
    names = {old.strip(): new.strip() for old, _, new in (pair.partition("=") for pair in pairs)}
    if not all(names) or not all(names.values()):
        raise UserError('Write each --rename as "OLD=NEW".')
    return names


def class_ids(source: Mapping[str, int | None]) -> dict[str, int]:
    """Give each class a positive id, keeping its id from the imported labels if it has one.

    Ids that start at 0 are moved up by one, because AVA's tools skip the id 0.
    """
    shift = 0 in source.values()
    kept = {name: number + shift for name, number in source.items() if number is not None}
    free = (number for number in count(1) if number not in kept.values())
    return {name: kept.get(name) or next(free) for name in source}


def unlabelled_classes(dataset: Dataset) -> list[str]:
    """Return the classes that no video is labelled for."""
    labelled = set(flatten_names(dataset.videos.labelled)[1].categories)
    return [name for name in dataset.classes if name not in labelled]


def has_one_action_each(boxes: pd.DataFrame) -> bool:
    """Return whether every person whose actions are labelled has exactly one."""
    counts = np.bincount(flatten_names(boxes.actions)[0], minlength=len(boxes))
    return bool((counts == 1)[boxes.actions.notna().to_numpy()].all())


def check_similar_names(known: Sequence[str], added: Sequence[str], keep_apart: Collection[str]) -> None:
    """Raise if an added class differs from another only in spelling, unless it is in `keep_apart`."""
    spelled, pairs = {_spelling_key(name): name for name in known}, {}
    for name in added:
        other = spelled.setdefault(_spelling_key(name), name)
        if other != name and name not in known and name not in keep_apart:
            pairs[name] = other
    if options := " ".join(f'--rename "{name}={other}"' for name, other in pairs.items()):
        raise UserError(
            f"Some classes differ from others only in spelling. To join them, import with {options}. "
            "To keep one as a separate class, rename it to itself."
        )


def _spelling_key(name: str) -> str:
    """Drop a name's case, spaces and punctuation. Combining marks stay: in Thai or Hindi they tell words apart."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(char for char in folded if unicodedata.category(char)[0] in "LMNS") or folded
