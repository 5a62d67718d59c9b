"""How long a model takes over a keyframe."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.components.inference.predictor import Predictor
from actorlab.components.places import Place, on_disk
from actorlab.components.video.layout import files_of

TIMED_KEYFRAMES = 50


def keyframe_milliseconds(predictor: Predictor, keyframes: pd.DataFrame, entries: Mapping[str, Place]) -> float:
    """The mean, from stored video to actions, over a sample of these keyframes."""
    sample = keyframes.sample(min(len(keyframes), TIMED_KEYFRAMES), random_state=0)
    runs = [(entries[video], seconds.to_numpy()) for video, seconds in sample.groupby("video").seconds]
    _seconds_over(predictor, *runs[0])  # the first call sets up kernels
    return 1000 * sum(_seconds_over(predictor, *run) for run in runs) / len(sample)


def _seconds_over(predictor: Predictor, entry: Place, keyframes: np.ndarray) -> float:
    """Without the time that it takes to fetch the video."""
    with tempfile.TemporaryDirectory() as store, ExitStack() as held:
        for file in files_of(entry):
            Path(store, file.name).symlink_to(held.enter_context(on_disk(file)).absolute())
        began = time.perf_counter()
        predictor.predict(Path(store, entry.name), keyframes=keyframes)
        return time.perf_counter() - began
