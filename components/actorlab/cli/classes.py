"""The `classes` command."""

from pathlib import Path
from typing import Annotated

import typer

from actorlab.core.errors import UserError, raise_if_problems
from actorlab.data.checks import find_schema_problems
from actorlab.data.classes import class_ids, parse_renames, rename_classes
from actorlab.data.dataset import Dataset
from actorlab.data.importing.add import write_dataset
from actorlab.runtime.dvc.data import changing_dataset


def classes(
    folder: Annotated[Path, typer.Argument(metavar="DATASET", exists=True, file_okay=False)],
    rename: Annotated[list[str] | None, typer.Option(help="OLD=NEW; a name in use joins the two.")] = None,
    remove: Annotated[list[str] | None, typer.Option(help="A class to remove; its people stay.")] = None,
) -> None:
    """List a dataset's classes, after renaming, joining or removing some. Options may be repeated."""
    if names := {**parse_renames(rename or []), **dict.fromkeys(remove or [])}:
        with changing_dataset(folder):
            before = _load(folder)
            if unknown := [name for name in names if name not in before.classes]:
                raise UserError(f"{folder} has no classes {unknown}. It has {before.classes}.")
            after = rename_classes(before, names)
            write_dataset(after, {}, folder)
        if after.manifest.multi_label and not before.manifest.multi_label:
            print("The dataset is multi-label now, as a person may be doing none of its classes.")
    dataset = _load(folder)
    ids = class_ids(dataset.manifest.classes)
    for name, count in dataset.class_counts().items():
        print(f"{ids[name]}: {name} ({count:,} boxes)")


def _load(folder: Path) -> Dataset:
    dataset = Dataset.load(folder)
    raise_if_problems(find_schema_problems(dataset), f"{folder} has problems.")
    return dataset
