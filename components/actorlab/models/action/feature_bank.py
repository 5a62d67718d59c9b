"""Long-term context: LFB's feature bank and AIA's memory, which both hold actor features by video and time."""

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

FEATURES_FILE, PEOPLE_FILE = "features.npy", "people.parquet"


class FeatureBank:
    """LFB's long-term feature bank. `people` is from `select_bank_boxes`, and `features` has a row for each."""

    def __init__(self, people: pd.DataFrame, settings: BankSettings, features: np.ndarray) -> None:
        self._settings, self._windows = settings, WindowIndex(KeyframeIndex(people), settings.people)
        self.features = features

    @staticmethod
    def from_folder(folder: Path, settings: BankSettings) -> FeatureBank:
        """Open a bank in a temporary folder. Its features are pickled with it, and Ray shares them."""
        return FeatureBank(
            pd.read_parquet(folder / PEOPLE_FILE), settings, np.asarray(np.load(folder / FEATURES_FILE, mmap_mode="r"))
        )

    def read(self, keyframes: KeyframeIndex, numbers: Sequence[int] | np.ndarray) -> torch.Tensor:
        """Return the bank's window around these keyframes, as (keyframes, rows, width), padded with zeros.

        For a block that only averages, the rows are already averaged into one.
        """
        rows = self._windows.around(keyframes, numbers, self._settings.seconds).reshape(len(numbers), -1)
        window = torch.from_numpy(gather_rows(self.features, rows))
        return window if self._settings.block == "attention" else window.mean(1, keepdim=True)


class StoredFeatureBank(FeatureBank):
    """A bank in a lasting folder. Every process on a host memory-maps the same file."""

    def __init__(self, folder: StoragePath, settings: BankSettings) -> None:
        with cached_copy(folder) as path:
            super().__init__(
                pd.read_parquet(path / PEOPLE_FILE), settings, np.load(path / FEATURES_FILE, mmap_mode="r")
            )
        self._folder = folder

    @staticmethod
    def write(folder: Path, people: pd.DataFrame, features: Iterable[np.ndarray], width: int) -> None:
        """Write a bank. `features` yields the features of `people` in order, as arrays of (n, width)."""
        folder.mkdir(exist_ok=True)
        table, done = np.lib.format.open_memmap(folder / FEATURES_FILE, "w+", np.float16, (len(people), width)), 0
        for part in features:
            table[done : (done := done + len(part))] = part
        assert done == len(people)
        table.flush()
        people.to_parquet(folder / PEOPLE_FILE)

    def __reduce__(self) -> tuple[Any, ...]:
        """Let a worker map the file itself, since pickling the map would copy it."""
        return StoredFeatureBank, (self._folder, self._settings)


class AsyncMemory:
    """AIA's asynchronous memory: the actor features of each training keyframe, as the model last computed them.

    Every worker holds the same table, and changes it only between steps.
    """

    def __init__(self, keyframes: KeyframeIndex, settings: InteractionSettings, width: int) -> None:
        self._keyframes, self._seconds = keyframes, 2 * settings.reach + 1
        self._windows = WindowIndex(keyframes, settings.people)
        self._features = np.zeros((self._windows.counts.sum(), width), np.float16)
        self._losses = np.zeros(len(self._features), np.float32)  # of the step that wrote each row
        self._latest_loss = np.zeros(1, np.float32)
        self._pending: list[tuple[int, torch.Tensor]] = []

    def read(self, numbers: list[int]) -> torch.Tensor:
        """Return the window around these keyframes, as (keyframes, seconds, people, width).

        A feature is scaled down by how far the loss has moved since it was written.
        """
        rows = self._windows.around(self._keyframes, numbers, self._seconds)
        low, high = (extreme(self._losses[rows], self._latest_loss) for extreme in (np.minimum, np.maximum))
        weights = np.divide(low, high, out=np.ones_like(low), where=high > 0)
        return torch.from_numpy(gather_rows(self._features, rows) * weights[..., None])

    def record(self, keyframe: int, actors: torch.Tensor) -> None:
        """Queue a keyframe's features of (people, width), to be written at the end of the step."""
        self._pending.append((keyframe, actors[: self._windows.counts[keyframe]]))

    def end_step(self, loss_share: float) -> None:
        """Write all workers' queued features. Every worker calls this, with its part of the step's mean loss."""
        shares: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(
            shares, (loss_share, [(number, one.half().cpu().numpy()) for number, one in self._pending])
        )
        self._pending, self._latest_loss[0] = [], sum(loss for loss, _ in shares)
        for keyframe, actors in (pending for _, part in shares for pending in part):
            rows = self._windows.starts[keyframe] + np.arange(len(actors))
            self._features[rows], self._losses[rows] = actors, self._latest_loss

    def state(self) -> StateDict:
        """Return the tensors to checkpoint. They are views, so writing to them restores the memory."""
        arrays = {"features": self._features, "losses": self._losses, "latest_loss": self._latest_loss}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


class WindowIndex:
    """Locates the first `people` of each keyframe in a table of features. It holds no features itself."""

    def __init__(self, keyframes: KeyframeIndex, people: int) -> None:
        self._keyframes, self._people = keyframes, people
        self.counts = np.minimum(keyframes.counts, people)
        self.starts = np.cumsum(self.counts) - self.counts
        self._number_of = {name: number for number, name in enumerate(keyframes.videos)}

    def around(self, keyframes: KeyframeIndex, numbers: Sequence[int] | np.ndarray, seconds: int) -> np.ndarray:
        """Return the table's rows around these keyframes, as (keyframes, seconds, people), with -1 for nobody.

        Each second takes the stored keyframe that is nearest to it, if one is within half a second.
        """
        rows, slots = np.full((len(numbers), seconds, self._people), -1), np.arange(self._people)
        for window, number in zip(rows, numbers, strict=True):
            stored = self._keyframes.of_video(self._number_of.get(keyframes.videos[keyframes.video_of[number]], -1))
            if len(stored):
                wanted = keyframes.seconds[number] + np.arange(seconds) - seconds // 2
                times = self._keyframes.seconds[stored]
                nearest = np.searchsorted((times[1:] + times[:-1]) / 2, wanted)
                early_by = (wanted - times[nearest]).round(6)
                present = ((early_by > -0.5) & (early_by <= 0.5))[:, None] & (
                    slots < self.counts[stored[nearest], None]
                )
                window[present] = (self.starts[stored[nearest], None] + slots)[present]
        return rows


def select_bank_boxes(proposals: pd.DataFrame, settings: BankSettings) -> pd.DataFrame:
    """Select the boxes that enter a bank, in its order: the most confident on the first keyframe of each second."""
    people = sort_detections(proposals[proposals.score >= settings.threshold])
    first = people.seconds.groupby([people.video, people.seconds.round(3) // 1]).transform("min")
    return (
        people[people.seconds == first]
        .groupby(KEYFRAME)
        .head(settings.people)[[*KEYFRAME, *BOX]]
        .reset_index(drop=True)
    )


def sort_detections(people: pd.DataFrame) -> pd.DataFrame:
    """Sort boxes by video and time, with each keyframe's most confident first."""
    return people.sort_values(["video", "seconds", "score"], ascending=[True, True, False], kind="stable")


def gather_rows(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Index `features` of (n, width) by `rows` of any shape, with zeros where a row is -1."""
    window = np.zeros((*rows.shape, features.shape[1]), np.float32)
    window[rows >= 0] = features[rows[rows >= 0]]
    return window
