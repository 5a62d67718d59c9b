"""Synthetic labels, and the predictions of synthetic models for them."""

import numpy as np
import pandas as pd

from actorlab.data.dataset import Dataset, Manifest
from actorlab.evaluation.predictions import Predictions

CLASSES = ["sit", "run", "wave"]


def made_up_truth(rng, videos=20, seconds=12, classes=CLASSES):
    """One person on each keyframe."""
    names = [f"v{number:02}" for number in range(videos)]
    table = pd.DataFrame({"video": names, "width": 100, "height": 100, "labelled": [classes] * videos})
    keyframes = pd.DataFrame(
        {"video": np.repeat(names, seconds), "seconds": np.tile(np.arange(seconds, dtype=float), videos)}
    )
    actions = [np.compress(row, classes).tolist() for row in rng.random((len(keyframes), len(classes))) < 0.35]
    boxes = keyframes.assign(x1=0.1, y1=0.1, x2=0.3, y2=0.9, actions=actions)
    return Dataset(
        Manifest(sources=("test",), classes=dict.fromkeys(classes), multi_label=True), table, keyframes, boxes
    )


def answers_of(truth, rng, skill, protocol="ava-uncapped"):
    """Like a real model, it is better at some videos than at others. `skill` may differ by class."""
    video_skill = rng.normal(0, 0.6, (len(truth.videos), 1))[pd.factorize(truth.boxes.video)[0]]
    labels = truth.action_matrix()
    logits = (labels - 0.5) * (np.array(skill) + video_skill) + rng.normal(size=labels.shape)
    return Predictions(truth, truth.boxes.assign(score=1.0), 1 / (1 + np.exp(-logits)), protocol)
