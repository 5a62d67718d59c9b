"""People on keyframes, as batches for the model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from actorlab.components.data.tables import BOX, KEYFRAME
from actorlab.components.video.clips import ClipSettings, View, read_clip
from actorlab.components.video.reader import open_stored


class Pick(NamedTuple):
    """Some of the people on one keyframe, as rows of the table, and how to look at them."""

    rows: np.ndarray
    view: View


class Batch(NamedTuple):
    crops: torch.Tensor  # uint8 (crops, frames, size, size, 3)
    actor_crops: torch.Tensor  # for each person, the index of their crop
    scene_crops: torch.Tensor  # and of their clip's scene

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


class People:
    """A table of boxes, grouped by keyframe so that each clip is decoded once for everyone in it."""

    def __init__(self, table: pd.DataFrame, entries: Mapping[str, Path], clip: ClipSettings, scene: bool) -> None:
        self.clip, self._scene = clip, scene
        self.keyframe_of = table.groupby(KEYFRAME).ngroup().to_numpy()
        self.counts = np.bincount(self.keyframe_of)
        self._by_keyframe = np.argsort(self.keyframe_of, kind="stable")
        self._ends = np.cumsum(self.counts)
        self._video_of, names = pd.factorize(table.video)
        self._entries = [entries[name] for name in names]
        self._seconds, self._boxes = table.seconds.to_numpy(), table[BOX].to_numpy(float)

    def rows_of(self, keyframe: int) -> np.ndarray:
        return self._by_keyframe[self._ends[keyframe] - self.counts[keyframe] : self._ends[keyframe]]

    def read(self, picks: Sequence[Pick]) -> Batch:
        """The people come out in the order of the picks' rows."""
        clips = [self._read_clip(pick) for pick in picks]
        ends = np.cumsum([len(clip) for clip in clips])
        actors = [
            end - len(clip) + np.arange(len(pick.rows)) for pick, clip, end in zip(picks, clips, ends, strict=True)
        ]
        scenes = np.repeat(ends - 1, [len(pick.rows) for pick in picks])
        return Batch(*map(torch.from_numpy, (np.concatenate(clips), np.concatenate(actors), scenes)))

    def _read_clip(self, pick: Pick) -> np.ndarray:
        video = open_stored(self._entries[self._video_of[pick.rows[0]]])
        times = self.clip.times(self._seconds[pick.rows[0]])
        return read_clip(video, times, self._boxes[pick.rows], pick.view, self._scene)
