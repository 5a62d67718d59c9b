"""How long a model takes over a keyframe."""

import time
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from actorlab.components.inference.predictor import Predictor

TIMED_KEYFRAMES = 50


def keyframe_milliseconds(predictor: Predictor, keyframes: pd.DataFrame, entries: Mapping[str, Path]) -> float:
    """The mean, from stored video to actions, over a sample of these keyframes."""
    sample = keyframes.sample(min(len(keyframes), TIMED_KEYFRAMES), random_state=0)
    runs = [(entries[video], seconds.to_numpy()) for video, seconds in sample.groupby("video").seconds]
    predictor.predict(runs[0][0], keyframes=runs[0][1])  # the first call sets up kernels
    began = time.perf_counter()
    for entry, seconds in runs:
        predictor.predict(entry, keyframes=seconds)
    return 1000 * (time.perf_counter() - began) / len(sample)
