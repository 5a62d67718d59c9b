"""The long-term feature bank: one file of actors' features, which every process on a host maps and shares."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist

from actorlab.core.paths import StoragePath, cached_copy
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.models.action.batches import KeyframeIndex
from actorlab.models.action.heads.context import BankSettings
from actorlab.models.action.heads.interaction import InteractionSettings
from actorlab.models.weights import StateDict

FEATURES, PEOPLE = "features.npy", "people.parquet"


def select_bank_boxes(proposals: pd.DataFrame, settings: BankSettings) -> pd.DataFrame:
    """The most confident few on the first keyframe of each second, in the bank's order."""
    people = sort_detections(proposals[proposals.score >= settings.threshold])
    first = people.seconds.groupby([people.video, people.seconds.round(3) // 1]).transform("min")
    return (
        people[people.seconds == first]
        .groupby(KEYFRAME)
        .head(settings.people)[[*KEYFRAME, *BOX]]
        .reset_index(drop=True)
    )


class FeatureBank:
    def __init__(self, people: pd.DataFrame, settings: BankSettings, features: np.ndarray) -> None:
        """`people` is from `select_bank_boxes`, and `features` has a row for each."""
        self._settings, self._windows = settings, Windows(KeyframeIndex(people), settings.people)
        self.features = features

    @staticmethod
    def of_folder(folder: Path, settings: BankSettings) -> FeatureBank:
        """For a bank that does not last. It takes its features along when it is pickled, and Ray shares them."""
        return FeatureBank(
            pd.read_parquet(folder / PEOPLE), settings, np.asarray(np.load(folder / FEATURES, mmap_mode="r"))
        )

    def read(self, keyframes: KeyframeIndex, numbers: Sequence[int] | np.ndarray) -> torch.Tensor:
        """(keyframes, rows, width), padded with zeros. A block that only averages gets the average."""
        rows = self._windows.around(keyframes, numbers, self._settings.seconds).reshape(len(numbers), -1)
        window = torch.from_numpy(gathered(self.features, rows))
        return window if self._settings.block == "attention" else window.mean(1, keepdim=True)


class StoredFeatureBank(FeatureBank):
    def __init__(self, folder: StoragePath, settings: BankSettings) -> None:
        with cached_copy(folder) as path:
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
        return StoredFeatureBank, (self._folder, self._settings)


# JOINED: AIA's asynchronous memory: each training keyframe's actors, as the model last saw them.


class Memory:
    """Every worker holds the same table, and changes it only between steps."""

    def __init__(self, keyframes: KeyframeIndex, settings: InteractionSettings, width: int) -> None:
        self._keyframes, self._seconds = keyframes, 2 * settings.reach + 1
        self._windows = Windows(keyframes, settings.people)
        self._features = np.zeros((self._windows.counts.sum(), width), np.float16)
        self._losses = np.zeros(len(self._features), np.float32)  # of the step that wrote each row
        self._latest_loss = np.zeros(1, np.float32)
        self._seen: list[tuple[int, torch.Tensor]] = []

    def read(self, numbers: list[int]) -> torch.Tensor:
        """A feature counts for less, the further the loss has moved since it was written."""
        rows = self._windows.around(self._keyframes, numbers, self._seconds)
        low, high = (pick(self._losses[rows], self._latest_loss) for pick in (np.minimum, np.maximum))
        trust = np.divide(low, high, out=np.ones_like(low), where=high > 0)
        return torch.from_numpy(gathered(self._features, rows) * trust[..., None])

    def note(self, keyframe: int, actors: torch.Tensor) -> None:
        self._seen.append((keyframe, actors[: self._windows.counts[keyframe]]))

    def end_step(self, loss_share: float) -> None:
        """Every worker calls this, with its part of the step's mean loss."""
        shares: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shares, (loss_share, [(number, one.half().cpu().numpy()) for number, one in self._seen]))
        self._seen, self._latest_loss[0] = [], sum(loss for loss, _ in shares)
        for keyframe, actors in (seen for _, part in shares for seen in part):
            rows = self._windows.starts[keyframe] + np.arange(len(actors))
            self._features[rows], self._losses[rows] = actors, self._latest_loss

    def state(self) -> StateDict:
        """Views, so that writing to them restores it."""
        arrays = {"features": self._features, "losses": self._losses, "latest_loss": self._latest_loss}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


# JOINED: Actors' features by video and time, and the window of them around a keyframe.


class Windows:
    """Says where each keyframe's first few people lie in a table of features. It holds no features itself."""

    def __init__(self, keyframes: KeyframeIndex, people: int) -> None:
        self._keyframes, self._people = keyframes, people
        self.counts = np.minimum(keyframes.counts, people)
        self.starts = np.cumsum(self.counts) - self.counts
        self._number_of = {name: number for number, name in enumerate(keyframes.videos)}

    def around(self, keyframes: KeyframeIndex, numbers: Sequence[int] | np.ndarray, seconds: int) -> np.ndarray:
        """The table's rows for each of these keyframes, as (keyframes, seconds, people); -1 where there is nobody.

        Each second takes the stored keyframe that is nearest to it, if one is within half a second.
        """
        rows, seats = np.full((len(numbers), seconds, self._people), -1), np.arange(self._people)
        for window, number in zip(rows, numbers, strict=True):
            stored = self._keyframes.of_video(self._number_of.get(keyframes.videos[keyframes.video_of[number]], -1))
            if len(stored):
                wanted = keyframes.seconds[number] + np.arange(seconds) - seconds // 2
                times = self._keyframes.seconds[stored]
                nearest = np.searchsorted((times[1:] + times[:-1]) / 2, wanted)
                early_by = (wanted - times[nearest]).round(6)
                there = ((early_by > -0.5) & (early_by <= 0.5))[:, None] & (seats < self.counts[stored[nearest], None])
                window[there] = (self.starts[stored[nearest], None] + seats)[there]
        return rows


def gathered(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """With zeros for -1."""
    window = np.zeros((*rows.shape, features.shape[1]), np.float32)
    window[rows >= 0] = features[rows[rows >= 0]]
    return window


def sort_detections(people: pd.DataFrame) -> pd.DataFrame:
    """In order of video and time, with each keyframe's most confident boxes first."""
    return people.sort_values(["video", "seconds", "score"], ascending=[True, True, False], kind="stable")
