"""The long-term feature bank: one file of actors' features, which every process on a host maps and shares."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from actorlab.components.action.batches import Keyframes
from actorlab.components.action.context import BankSettings
from actorlab.components.action.windows import Windows, best_first, gathered
from actorlab.components.data.tables import BOX, KEYFRAME

FEATURES, PEOPLE = "features.npy", "people.parquet"


def bank_people(proposals: pd.DataFrame, settings: BankSettings) -> pd.DataFrame:
    """The most confident few on the first keyframe of each second, in the bank's order."""
    people = best_first(proposals[proposals.score >= settings.threshold])
    first = people.seconds.groupby([people.video, people.seconds.round(3) // 1]).transform("min")
    return (
        people[people.seconds == first]
        .groupby(KEYFRAME)
        .head(settings.people)[[*KEYFRAME, *BOX]]
        .reset_index(drop=True)
    )


class Bank:
    def __init__(self, folder: Path, settings: BankSettings) -> None:
        self._folder, self._settings = folder, settings
        self._windows = Windows(Keyframes(pd.read_parquet(folder / PEOPLE)), settings.people)

    @staticmethod
    def write(folder: Path, people: pd.DataFrame, features: Iterable[np.ndarray], width: int) -> None:
        """`people` is from `bank_people`, and `features` has theirs, in parts."""
        folder.mkdir(exist_ok=True)
        table, done = np.lib.format.open_memmap(folder / FEATURES, "w+", np.float16, (len(people), width)), 0
        for part in features:
            table[done : (done := done + len(part))] = part
        assert done == len(people)
        table.flush()
        people.to_parquet(folder / PEOPLE)

    @cached_property
    def features(self) -> np.ndarray:
        return np.load(self._folder / FEATURES, mmap_mode="r")

    def read(self, keyframes: Keyframes, numbers: Sequence[int] | np.ndarray) -> torch.Tensor:
        """(keyframes, rows, width), padded with zeros. A block that only averages gets the average."""
        rows = self._windows.around(keyframes, numbers, self._settings.seconds).reshape(len(numbers), -1)
        window = torch.from_numpy(gathered(self.features, rows))
        return window if self._settings.block == "attention" else window.mean(1, keepdim=True)

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the file itself; pickled, the map would become a copy."""
        return {name: value for name, value in vars(self).items() if name != "features"}
