"""How long a model takes over a keyframe."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.atomic import scratch_folder
from actorlab.core.executor import Executor
from actorlab.core.paths import StoragePath, cached_copy
from actorlab.inference.predictor import Predictor
from actorlab.video.store import entry_files

TIMED_KEYFRAMES = 50


Run = tuple[StoragePath, np.ndarray]  # a video in the store, and the times of its keyframes


def measure_latency_ms(
    model: StoragePath, keyframes: pd.DataFrame, entries: Mapping[str, StoragePath], spread: Executor
) -> float:
    """The mean, from stored video to actions, over a sample of these keyframes. One worker is timed."""
    sample = keyframes.sample(min(len(keyframes), TIMED_KEYFRAMES), random_state=0)
    runs = [(entries[video], seconds.to_numpy()) for video, seconds in sample.groupby("video").seconds]
    (seconds,) = spread(_Timing(model), [runs])
    return 1000 * seconds / len(sample)


@dataclass(frozen=True)
class _Timing:
    model: StoragePath

    def size(self, runs: list[Run]) -> int:
        return sum(len(seconds) for _, seconds in runs)

    def reads(self, runs: list[Run]) -> list[StoragePath]:
        return []  # fetching would share the cores with what is timed

    def __call__(self, runs: list[Run]) -> float:
        with cached_copy(self.model) as folder:
            predictor = Predictor(folder)
        _seconds_over(predictor, *runs[0])  # the first call sets up kernels
        return sum(_seconds_over(predictor, *run) for run in runs)


def _seconds_over(predictor: Predictor, entry: StoragePath, keyframes: np.ndarray) -> float:
    """Without the time that it takes to fetch the video."""
    with scratch_folder() as store, ExitStack() as held:
        for file in entry_files(entry):
            Path(store, file.name).symlink_to(held.enter_context(cached_copy(file)).absolute())
        began = time.perf_counter()
        predictor.predict(Path(store, entry.name), keyframes=keyframes)
        return time.perf_counter() - began
