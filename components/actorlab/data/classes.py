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


def parse_renames(pairs: list[str]) -> dict[str, str]:
    names = {old.strip(): new.strip() for old, _, new in (pair.partition("=") for pair in pairs)}
    if not all(names) or not all(names.values()):
        raise UserError('Write each --rename as "OLD=NEW".')
    return names


def class_ids(source: Mapping[str, int | None]) -> dict[str, int]:
    """The source's ids where it had them, moved up by one if they start at 0, which AVA's tools skip."""
    shift = 0 in source.values()
    kept = {name: number + shift for name, number in source.items() if number is not None}
    free = (number for number in count(1) if number not in kept.values())
    return {name: kept.get(name) or next(free) for name in source}


def renamed_ids(source: Mapping[str, int | None], names: Mapping[str, str | None]) -> dict[str, int | None]:
    """The classes after `rename_classes`. Each keeps its id, and a joined one has the first of its ids."""
    first_of: dict[str, str] = {}
    for name in source:
        if (new_name := names.get(name, name)) is not None:
            first_of.setdefault(new_name, name)
    classes = {name: source[first] for name, first in first_of.items()}
    ids = {name: class_ids(source)[first] for name, first in first_of.items()}
    return classes if class_ids(classes) == ids else {**ids}  # an id that followed from a position is now stated


def rename_classes(dataset: Dataset, names: Mapping[str, str | None]) -> Dataset:
    """Give classes new names, or remove those whose new name is None. Two that get one name become one class."""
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


def unlabelled_classes(dataset: Dataset) -> list[str]:
    """The classes that no video is labelled for."""
    labelled = set(flatten_names(dataset.videos.labelled)[1].categories)
    return [name for name in dataset.classes if name not in labelled]


def has_one_action_each(boxes: pd.DataFrame) -> bool:
    counts = np.bincount(flatten_names(boxes.actions)[0], minlength=len(boxes))
    return bool((counts == 1)[boxes.actions.notna().to_numpy()].all())


def spelling_key(name: str) -> str:
    """A name without its case, spaces and punctuation. Marks stay: in Thai or Hindi they tell words apart."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(one for one in folded if unicodedata.category(one)[0] in "LMNS") or folded


def refuse_lookalikes(known: Sequence[str], arriving: Sequence[str], apart: Collection[str]) -> None:
    """Ask about an arriving class that is spelled like a known or an earlier one, unless it is to be kept `apart`."""
    spelled, pairs = {spelling_key(name): name for name in known}, {}
    for name in arriving:
        other = spelled.setdefault(spelling_key(name), name)
        if other != name and name not in known and name not in apart:
            pairs[name] = other
    if options := " ".join(f'--rename "{name}={other}"' for name, other in pairs.items()):
        raise UserError(
            f"Some classes differ from others only in spelling. To join them, import with {options}. "
            "To keep one apart, rename it to itself."
        )
