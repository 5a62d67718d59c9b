"""Assigns videos to the training and validation splits, and keeps duplicate videos from leaking between splits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from actorlab.core.errors import MAX_ROWS_SHOWN, UserError
from actorlab.core.section import Section, fingerprint
from actorlab.data.dataset import Dataset
from actorlab.data.profile import left_out_notes
from actorlab.data.tables import flatten_names, multi_hot

Split = Literal["train", "val", "test"]


class DataSettings(Section):
    """The `data` section of the settings: which dataset to use, and how to split it."""

    dataset: str | None = Field(
        None, description="The dataset's folder under `data/`. `null` uses the only dataset there."
    )
    validation: float = Field(
        0.15,
        gt=0,
        lt=1,
        description="The fraction of training groups to hold out, if no validation split was imported.",
    )
    split_by: Literal["group", "video"] = Field(
        "group", description="Whether whole groups or single videos are held out for validation."
    )
    skip_bad_videos: bool = Field(False, description="Leave out missing and unreadable videos. The reports name them.")
    split_seed: int = Field(0, description="The seed of the validation split, which `seed` does not change.")


def assign_splits(dataset: Dataset, settings: DataSettings) -> Dataset:
    """Keep the imported splits, and hold out part of the training videos if none is for validation.

    A group's split depends only on the groups of its own and earlier imports, so adding videos never moves it.
    """
    videos = dataset.videos.assign(split=dataset.videos.split.fillna(_split_of_group(dataset.videos, settings)))
    if (videos.split == "val").any():
        return replace(dataset, videos=videos)
    units = split_units(videos, settings)[videos.split == "train"]
    if units.nunique() < 2:
        advice = ", or set data.split_by to video" if len(units) > 1 else ""
        raise UserError(
            f"Training and validation each need a {settings.split_by} of their own, "
            f"but there are {units.nunique()} outside the test split. Import more videos{advice}."
        )
    origins = _origins(dataset).loc[units.index].assign(unit=units)
    videos.loc[units.index[units.isin(_validation_units(origins, settings))], "split"] = "val"
    return replace(dataset, videos=videos)


def split_units(videos: pd.DataFrame, settings: DataSettings) -> pd.Series:
    """Return what each video is split with: its group, or the video alone."""
    return videos.group.fillna(videos.video) if settings.split_by == "group" else videos.video


def group_duplicate_videos(dataset: Dataset, contents: Mapping[str, str]) -> Dataset:
    """Put each ungrouped copy of a video into its original's group, so that both get the same split.

    `contents` has an id of the bytes of each video.
    """
    videos = dataset.videos
    originals = _original_rows(dataset, contents, ["import_number", "video"])
    copies = originals[(originals != originals.index) & videos.group.isna()]
    group, shared = videos.group.astype(object), videos.group.fillna(videos.video)[copies].to_numpy()
    group.loc[copies] = shared
    group.loc[copies.index] = shared
    return dataset.with_video_columns(group=group)


def drop_leaked_videos(dataset: Dataset, contents: Mapping[str, str]) -> Dataset:
    """Where copies of a video are in different splits, leave out all but those of one split.

    A test video is kept, so that a published split stays complete. Otherwise the first imported is, so that no video
    moves.
    """
    videos = dataset.videos
    originals = videos.loc[_original_rows(dataset, contents, ["not_test", "import_number", "split", "video"])]
    pairs = zip(videos.video, videos.split, originals.video, originals.split, strict=True)
    reasons = {
        video: f"it is the same file as the {split} video {other}" for video, own, other, split in pairs if own != split
    }
    kept = dataset.without_videos(reasons)
    if emptied := set(videos.split) - set(kept.videos.split):
        notes = " ".join(left_out_notes(reasons)[:MAX_ROWS_SHOWN])
        raise UserError(f"Every {min(emptied)} video is a copy of one in another split. Import other videos. {notes}")
    return kept


def _split_of_group(videos: pd.DataFrame, settings: DataSettings) -> pd.Series:
    """Return the split for a video that has none: test or val if its group has such a video, or else train."""
    units, splits = split_units(videos, settings), pd.Series("train", videos.index)
    for split in ("val", "test"):
        splits[units.isin(units[videos.split == split])] = split
    return splits


def _origins(dataset: Dataset) -> pd.DataFrame:
    """Return the origin of each row of `videos`. A video without one, as in version 1, has import 0 and no classes."""
    recorded = dataset.origins.drop_duplicates("video").set_index("video").reindex(dataset.videos.video)
    return recorded.fillna({"import_number": 0}).set_axis(dataset.videos.index)


def _original_rows(dataset: Dataset, contents: Mapping[str, str], order: list[str]) -> pd.Series:
    """For each row of `videos`, return the first row in `order` that shows an overlapping part of the same file."""
    videos = dataset.videos.assign(
        import_number=_origins(dataset).import_number,
        not_test=dataset.videos.split != "test",
        content=dataset.videos.video.map(contents),
        row=dataset.videos.index,
    ).sort_values(order)
    repeated = videos.loc[videos.content.duplicated(keep=False), ["content", "start", "end", "row"]]
    pairs = repeated.merge(repeated.drop_duplicates(["content", "start", "end"]), on="content", suffixes=("", "_other"))
    overlapping = pairs[~((pairs.start >= pairs.end_other) | (pairs.end <= pairs.start_other))]
    return overlapping.groupby("row").row_other.first().reindex(dataset.videos.index).fillna(videos.row).astype(int)


def _validation_units(origins: pd.DataFrame, settings: DataSettings) -> list[str]:
    """Choose the units to hold out. Each draws a split from a hash of its name.

    The draws of each import are then corrected in turn, so that both splits have every class if they can.
    """
    unit_of, units = pd.factorize(origins.unit, sort=True)
    draws = np.array([int(fingerprint(settings.split_seed, unit)[:8], 16) / 16**8 for unit in units])
    # The last column is a class that every video has, so that neither split is empty.
    names = sorted(flatten_names(origins.classes)[1].categories)
    in_video = np.pad(multi_hot(origins.classes, names), ((0, 0), (0, 1)), constant_values=True)
    unit_classes = np.zeros((len(units), len(names) + 1), bool)
    held_out, decided = draws < settings.validation, np.zeros(len(units), bool)
    for _, rows in sorted(origins.groupby("import_number").indices.items()):
        np.logical_or.at(unit_classes, unit_of[rows], in_video[rows])
        new = np.unique(unit_of[rows][~decided[unit_of[rows]]])
        in_train, in_val = (unit_classes[decided & (held_out == is_val)].any(axis=0) for is_val in (False, True))
        held_out[new] = _cover_classes(unit_classes[new], draws[new] - settings.validation, in_train, in_val)
        decided[new] = True
    return units[held_out].tolist()


def _cover_classes(
    unit_classes: np.ndarray, margins: np.ndarray, in_train: np.ndarray, in_val: np.ndarray
) -> np.ndarray:
    """Return a mask (units,) to hold out, so that as many classes as possible are in both splits.

    Training has priority. `unit_classes` is (units, classes). A unit with a negative margin drew validation, and those
    with the smallest margins are moved. `in_train` and `in_val` mark the classes that each split has already.
    """
    drawn = margins < 0
    train, val = (
        unit_classes[:, ~in_train & unit_classes.any(axis=0)],
        unit_classes[:, ~in_val & unit_classes.any(axis=0)],
    )
    if train[~drawn].any(axis=0).all() and val[drawn].any(axis=0).all():
        return drawn
    from scipy.optimize import LinearConstraint, milp  # imported late, because it takes a third of a second

    # The variables say whether each unit is held out, and whether each class is given up in each split.
    # Giving up a class costs more than all that ranks below it: a class changes two units at most, for under 1 each.
    rank = 2 * unit_classes.shape[1] + 2
    train_costs, val_costs = np.full(unit_classes.shape[1], rank**2), np.full(unit_classes.shape[1], rank)
    train_costs[-1], val_costs[-1] = 2 * rank**3, rank**3
    costs = [margins, train_costs[~in_train & unit_classes.any(axis=0)], val_costs[~in_val & unit_classes.any(axis=0)]]
    counts = np.vstack([-train.T.astype(int), val.T])
    lower_bounds = np.append(1 - train.sum(axis=0), np.ones(val.shape[1]))
    covered = LinearConstraint(np.hstack([counts, np.eye(len(counts))]), lb=lower_bounds)
    options = {"mip_rel_gap": 0}  # the exact optimum, which is the same in every version of the solver
    best = milp(np.concatenate(costs), constraints=covered, integrality=1, bounds=(0, 1), options=options)
    return best.x[: len(unit_classes)] > 0.5
