"""Measurement of how long a model takes for each keyframe."""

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

type _VideoSample = tuple[StoragePath, np.ndarray]  # a video in the store, and the times of its keyframes


def measure_latency_ms(
    model: StoragePath, keyframes: pd.DataFrame, entries: Mapping[str, StoragePath], executor: Executor
) -> float:
    """Return the mean milliseconds from stored video to actions, over a sample of the keyframes, on one worker."""
    chosen = keyframes.sample(min(len(keyframes), TIMED_KEYFRAMES), random_state=0)
    samples = [(entries[video], seconds.to_numpy()) for video, seconds in chosen.groupby("video").seconds]
    (seconds,) = executor(_LatencyTask(model), [samples])
    return 1000 * seconds / len(chosen)


@dataclass(frozen=True)
class _LatencyTask:
    """The work that an executor runs: it predicts the samples, and returns the seconds that they took."""

    model: StoragePath

    def size(self, samples: list[_VideoSample]) -> int:
        return sum(len(seconds) for _, seconds in samples)

    def reads(self, samples: list[_VideoSample]) -> list[StoragePath]:
        return []  # fetching would share the cores with what is timed

    def __call__(self, samples: list[_VideoSample]) -> float:
        with cached_copy(self.model) as folder:
            predictor = Predictor(folder)
        _time_prediction(predictor, *samples[0])  # the first call sets up kernels
        return sum(_time_prediction(predictor, *sample) for sample in samples)


def _time_prediction(predictor: Predictor, entry: StoragePath, keyframes: np.ndarray) -> float:
    """Return the seconds that predicting one video takes, not counting its download."""
    with scratch_folder() as store, ExitStack() as held:
        for file in entry_files(entry):
            Path(store, file.name).symlink_to(held.enter_context(cached_copy(file)).absolute())
        began = time.perf_counter()
        predictor.predict(Path(store, entry.name), keyframes=keyframes)
        return time.perf_counter() - began
