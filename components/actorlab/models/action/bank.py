"""The long-term feature bank: one file of actors' features, which every process on a host maps and shares."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from actorlab.core.places import Place, on_disk
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.models.action.batches import Keyframes
from actorlab.models.action.context import BankSettings
from actorlab.models.action.windows import Windows, best_first, gathered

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
    def __init__(self, people: pd.DataFrame, settings: BankSettings, features: np.ndarray) -> None:
        """`people` is from `bank_people`, and `features` has a row for each."""
        self._settings, self._windows = settings, Windows(Keyframes(people), settings.people)
        self.features = features

    @staticmethod
    def of_folder(folder: Path, settings: BankSettings) -> Bank:
        """For a bank that does not last. It takes its features along when it is pickled, and Ray shares them."""
        return Bank(pd.read_parquet(folder / PEOPLE), settings, np.asarray(np.load(folder / FEATURES, mmap_mode="r")))

    def read(self, keyframes: Keyframes, numbers: Sequence[int] | np.ndarray) -> torch.Tensor:
        """(keyframes, rows, width), padded with zeros. A block that only averages gets the average."""
        rows = self._windows.around(keyframes, numbers, self._settings.seconds).reshape(len(numbers), -1)
        window = torch.from_numpy(gathered(self.features, rows))
        return window if self._settings.block == "attention" else window.mean(1, keepdim=True)


class StoredBank(Bank):
    def __init__(self, folder: Place, settings: BankSettings) -> None:
        with on_disk(folder) as path:
            super().__init__(pd.read_parquet(path / PEOPLE), settings, np.load(path / FEATURES, mmap_mode="r"))
        self._folder = folder

    @staticmethod
    def write(folder: Path, people: pd.DataFrame, features: Iterable[np.ndarray], width: int) -> None:
        """`features` has those of `people`, in parts."""
        folder.mkdir(exist_ok=True)
        table, done = np.lib.format.open_memmap(folder / FEATURES, "w+", np.float16, (len(people), width)), 0
        for part in features:
            table[done : (done := done + len(part))] = part
        assert done == len(people)
        table.flush()
        people.to_parquet(folder / PEOPLE)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker maps the file itself; pickled, the map would become a copy."""
        return StoredBank, (self._folder, self._settings)
