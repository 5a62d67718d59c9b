"""Choosing the validation videos."""

from dataclasses import replace
from typing import Literal

import pandas as pd
from pydantic import Field

from actorlab.components.data.dataset import Dataset
from actorlab.components.errors import UserError
from actorlab.components.section import Section, fingerprint

Split = Literal["train", "val", "test"]


class DataSettings(Section):
    dataset: str | None = Field(None, description="A folder under data/; null takes the only dataset there")
    validation: float = Field(0.15, gt=0, lt=1, description="Share of training groups held out, if none was imported")
    split_by: Literal["group", "video"] = Field("group", description="What stays on one side of that split")
    skip_bad_videos: bool = Field(False, description="Leave out missing and damaged videos; reports name them")
    split_seed: int = Field(0, description="Draws another validation split; `seed` does not")


def assign_splits(dataset: Dataset, settings: DataSettings) -> Dataset:
    """Keep an imported split, and hold out part of the training videos if it has no validation part.

    Each group's side follows from its name alone, so adding videos never moves an old one.
    """
    videos = dataset.videos.assign(split=dataset.videos.split.fillna(_side_of_group(dataset.videos, settings)))
    if (videos.split == "val").any():
        return replace(dataset, videos=videos)
    units = split_units(videos, settings)[videos.split == "train"]
    draws = units.map(lambda unit: int(fingerprint(settings.split_seed, unit)[:8], 16) / 16**8)
    held_out = draws < settings.validation
    if held_out.all() or not held_out.any():
        raise UserError(_explain_empty_side(draws.drop_duplicates().sort_values().tolist(), settings))
    videos.loc[held_out.index[held_out], "split"] = "val"
    return replace(dataset, videos=videos)


def split_units(videos: pd.DataFrame, settings: DataSettings) -> pd.Series:
    return videos.group.fillna(videos.video) if settings.split_by == "group" else videos.video


def _side_of_group(videos: pd.DataFrame, settings: DataSettings) -> pd.Series:
    """A video that came with no split follows the rest of its group, out of training if any of them is."""
    units, sides = split_units(videos, settings), pd.Series("train", videos.index)
    for side in ("val", "test"):
        sides[units.isin(units[videos.split == side])] = side
    return sides


def _explain_empty_side(draws: list[float], settings: DataSettings) -> str:
    if len(draws) < 2:
        return (
            f"Training and validation each need a {settings.split_by} of their own, "
            f"but there are {len(draws)} outside the test split. Import more videos."
        )
    return (
        f"With only {len(draws)} {settings.split_by}s, data.validation={settings.validation} leaves training or "
        f"validation empty. Set it to {(draws[0] + draws[1]) / 2:.4f} to hold out one, or change data.split_seed."
    )
