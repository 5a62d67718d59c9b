"""Choosing the validation videos."""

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
    """Keep an imported split, and hold out part of the training videos if it has no validation part.

    A group's side is decided among the groups of its own and earlier imports, so adding videos never moves it.
    """
    videos = dataset.videos.assign(split=dataset.videos.split.fillna(_side_of_group(dataset.videos, settings)))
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
    videos.loc[units.index[units.isin(_held_out(origins, settings))], "split"] = "val"
    return replace(dataset, videos=videos)


def group_duplicate_videos(dataset: Dataset, contents: Mapping[str, str]) -> Dataset:
    """Put each copy of a video that has no group into its original's, so that our split keeps the two together.

    `contents` has a name for the bytes of each video.
    """
    videos = dataset.videos
    originals = _originals(dataset, contents, ["import_number", "video"])
    copies = originals[(originals != originals.index) & videos.group.isna()]
    group, shared = videos.group.astype(object), videos.group.fillna(videos.video)[copies].to_numpy()
    group.loc[copies] = shared
    group.loc[copies.index] = shared
    return replace(dataset, videos=videos.assign(group=group))


def drop_leaked_videos(dataset: Dataset, contents: Mapping[str, str]) -> Dataset:
    """Leave out the copies of a video that are on other sides of the split than the one that is kept.

    That is a test video, so that a published split stays whole; or else the first imported, so that none moves.
    """
    videos = dataset.videos
    originals = videos.loc[_originals(dataset, contents, ["not_test", "import_number", "split", "video"])]
    pairs = zip(videos.video, videos.split, originals.video, originals.split, strict=True)
    reasons = {
        video: f"it is the same file as the {side} video {other}" for video, own, other, side in pairs if own != side
    }
    kept = dataset.without_videos(reasons)
    if emptied := set(videos.split) - set(kept.videos.split):
        notes = " ".join(left_out_notes(reasons)[:MAX_ROWS_SHOWN])
        raise UserError(f"Every {min(emptied)} video is a copy of one in another split. Import other videos. {notes}")
    return kept


def split_units(videos: pd.DataFrame, settings: DataSettings) -> pd.Series:
    return videos.group.fillna(videos.video) if settings.split_by == "group" else videos.video


def _side_of_group(videos: pd.DataFrame, settings: DataSettings) -> pd.Series:
    """A video that came with no split follows the rest of its group, out of training if any of them is."""
    units, sides = split_units(videos, settings), pd.Series("train", videos.index)
    for side in ("val", "test"):
        sides[units.isin(units[videos.split == side])] = side
    return sides


def _origins(dataset: Dataset) -> pd.DataFrame:
    """For each row of `videos`. One that has no record, as in a dataset of version 1, came first with no classes."""
    recorded = dataset.origins.drop_duplicates("video").set_index("video").reindex(dataset.videos.video)
    return recorded.fillna({"import_number": 0}).set_axis(dataset.videos.index)


def _originals(dataset: Dataset, contents: Mapping[str, str], order: list[str]) -> pd.Series:
    """For each row of `videos`, the first row in this order that shows some of the same part of the same file."""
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


def _held_out(origins: pd.DataFrame, settings: DataSettings) -> list[str]:
    """The validation units. Each draws its side by its name, and each import then corrects the draws of its own."""
    unit_of, units = pd.factorize(origins.unit, sort=True)
    draws = np.array([int(fingerprint(settings.split_seed, unit)[:8], 16) / 16**8 for unit in units])
    # The last column is a class that every video has, so that neither side is empty.
    names = sorted(flatten_names(origins.classes)[1].categories)
    in_video = np.pad(multi_hot(origins.classes, names), ((0, 0), (0, 1)), constant_values=True)
    has = np.zeros((len(units), len(names) + 1), bool)
    held_out, decided = draws < settings.validation, np.zeros(len(units), bool)
    for _, rows in sorted(origins.groupby("import_number").indices.items()):
        np.logical_or.at(has, unit_of[rows], in_video[rows])
        new = np.unique(unit_of[rows][~decided[unit_of[rows]]])
        in_train, in_val = (has[decided & (held_out == side)].any(axis=0) for side in (False, True))
        held_out[new] = _covering(has[new], draws[new] - settings.validation, in_train, in_val)
        decided[new] = True
    return units[held_out].tolist()


def _covering(has: np.ndarray, margins: np.ndarray, in_train: np.ndarray, in_val: np.ndarray) -> np.ndarray:
    """Which units to hold out, so that as many classes as possible are on both sides, and training comes first.

    `has` is (units, classes). A unit with a negative margin drew validation, and the smallest margins change sides.
    `in_train` and `in_val` are the classes that each side has already.
    """
    drawn = margins < 0
    train, val = has[:, ~in_train & has.any(axis=0)], has[:, ~in_val & has.any(axis=0)]
    if train[~drawn].any(axis=0).all() and val[drawn].any(axis=0).all():
        return drawn
    from scipy.optimize import LinearConstraint, milp  # here, as it takes a third of a second to import

    # The variables say whether each unit is held out, and whether each class is given up on each side.
    # Giving up a class costs more than all that ranks below it: a class changes two units at most, for under 1 each.
    rank = 2 * has.shape[1] + 2
    train_costs, val_costs = np.full(has.shape[1], rank**2), np.full(has.shape[1], rank)
    train_costs[-1], val_costs[-1] = 2 * rank**3, rank**3
    costs = [margins, train_costs[~in_train & has.any(axis=0)], val_costs[~in_val & has.any(axis=0)]]
    counts = np.vstack([-train.T.astype(int), val.T])
    least = np.append(1 - train.sum(axis=0), np.ones(val.shape[1]))
    each_side_has_it = LinearConstraint(np.hstack([counts, np.eye(len(counts))]), lb=least)
    exactly = {"mip_rel_gap": 0}  # the one best answer, whatever the solver's version
    best = milp(np.concatenate(costs), constraints=each_side_has_it, integrality=1, bounds=(0, 1), options=exactly)
    return best.x[: len(has)] > 0.5
