"""The keyframes that a detector trains on: a weighted mix of datasets."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from actorlab.core.errors import UserError
from actorlab.core.places import Place
from actorlab.data.dataset import Dataset
from actorlab.data.prepared import Prepared
from actorlab.data.tables import BOX, keyframe_numbers
from actorlab.training.sampling import Pool

# Pictures are batched with others between the same two of these widths over heights.
ASPECT_EDGES = (0.65, 0.9, 1.15, 1.55)


class TrainingKeyframes:
    def __init__(self, main: Prepared, extras: Mapping[str, Prepared], weights: Mapping[str, float]) -> None:
        """The main dataset has weight 1. Only the training split of each is used."""
        for name, extra in extras.items():
            main.require_apart(extra, name)
        parts = [one.dataset.of_split("train") for one in (main, *extras.values())]
        if all(part.boxes.empty for part in parts):
            raise UserError("Nobody is labelled on the training keyframes. Import more, or change data.split_seed.")
        keyframes = pd.concat(
            _described(part, prepared, weight)
            for part, prepared, weight in zip(
                parts, (main, *extras.values()), (1, *(weights[name] for name in extras)), strict=True
            )
        )
        self._entry_of, self._entries = pd.factorize(keyframes.entry)
        self._video_of, self._videos = pd.factorize(keyframes.video)
        self._seconds = keyframes.seconds.to_numpy()
        self._people, self._ignored = (_ByKeyframe(parts, table) for table in ("boxes", "ignored"))
        self.aspects = keyframes.aspect.to_numpy()  # width over height
        groups = np.searchsorted(ASPECT_EDGES, self.aspects)
        self.pool = Pool(np.ones(len(keyframes), int), keyframes.weight.to_numpy(), groups)

    def describe(self, number: int) -> str:
        return f"{self._videos[self._video_of[number]]} at {self._seconds[number]:g} s"

    def entries_of(self, numbers: np.ndarray) -> list[Place]:
        return list(self._entries[pd.unique(self._entry_of[numbers])])

    def __getitem__(self, number: int) -> tuple[Place, float, np.ndarray, np.ndarray]:
        """Its video in the store, its time, its people and its ignore regions."""
        return self._entries[self._entry_of[number]], self._seconds[number], self._people[number], self._ignored[number]


class _ByKeyframe:
    """Each keyframe's boxes, in two flat arrays."""

    def __init__(self, parts: list[Dataset], table: str) -> None:
        counts = [
            np.bincount(keyframe_numbers(part.keyframes, getattr(part, table)), minlength=len(part.keyframes))
            for part in parts
        ]
        self._starts = np.append(0, np.cumsum(np.concatenate(counts)))
        # `Dataset.at` has put the rows in the order of the keyframes.
        self._boxes = np.concatenate([getattr(part, table)[BOX].to_numpy(float) for part in parts])

    def __getitem__(self, number: int) -> np.ndarray:
        return self._boxes[self._starts[number] : self._starts[number + 1]]


def _described(part: Dataset, prepared: Prepared, weight: float) -> pd.DataFrame:
    videos = part.videos.set_index("video").loc[part.keyframes.video]
    return part.keyframes.assign(
        entry=part.keyframes.video.map(prepared.entries),
        weight=weight / max(1, len(part.keyframes)),
        aspect=(videos.width / videos.height).to_numpy(float),
    )
