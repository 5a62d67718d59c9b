"""Chooses keyframes among the labelled frames, so that no short event is lost."""

import logging
from bisect import bisect_left, insort

import numpy as np
import pandas as pd

from actorlab.data.dataset import Dataset
from actorlab.data.tables import KEYFRAME, flatten_names, keyframe_indices
from actorlab.video.timeline import TIME_TOLERANCE

log = logging.getLogger(__name__)


def choose_keyframes(
    dataset: Dataset, interval: float, keep_untracked: bool, required: pd.DataFrame, undrawn: pd.DataFrame
) -> Dataset:
    """Keep the first keyframe in each `interval` seconds, one in each event that those miss, and the `required` ones.

    An event is a person's unbroken presence, or an unbroken run of one of their actions. With `keep_untracked`, each
    box that has no track is an event too. The `undrawn` keyframes, which were not labelled, are never kept.
    """
    keyframes = dataset.keyframes[KEYFRAME].sort_values(KEYFRAME, ignore_index=True)
    is_labelled = keyframe_indices(undrawn, keyframes) < 0
    if not interval:
        return dataset.at_keyframes(keyframes[is_labelled])
    first_in_interval = ~keyframes.assign(seconds=(keyframes.seconds + TIME_TOLERANCE) // interval).duplicated()
    keep = (is_labelled & (first_in_interval | (keyframe_indices(required, keyframes) >= 0))).to_numpy(copy=True)
    added = _keyframes_for_missed_events(_events(keyframes, dataset.boxes, keep_untracked), keep)
    keep[added] = True
    log.info("Kept %d of %d keyframes, %d of them for short events.", keep.sum(), len(keep), len(added))
    return dataset.at_keyframes(keyframes[keep])


def sparsely_drawn_videos(dataset: Dataset) -> pd.Index:
    """Return the videos in which most people are drawn on single frames, so that the frames between are unlabelled."""
    keyframes = dataset.keyframes[KEYFRAME].sort_values(KEYFRAME, ignore_index=True)
    people = _events(keyframes, dataset.boxes, keep_untracked=True).query("action < 0")
    share = (people["first"] == people["last"]).groupby(keyframes.video.to_numpy()[people["first"]]).mean()
    return share.index[share > 0.5]


def labelled_spans(keyframes: pd.DataFrame) -> pd.DataFrame:
    """Return the `video`, `start` and `end` of each run of evenly spaced keyframes, such as a CVAT job's frames."""
    keyframes = keyframes[KEYFRAME].sort_values(KEYFRAME, ignore_index=True)
    runs = keyframes.groupby(_run_numbers(keyframes))
    return runs.agg(video=("video", "first"), start=("seconds", "min"), end=("seconds", "max"))


def _run_numbers(keyframes: pd.DataFrame) -> pd.Series:
    """Number the runs of sorted keyframes. A run ends with its video, or at a gap in the usual spacing."""
    steps = keyframes.groupby("video").seconds.diff()
    return (~(steps <= 2.5 * steps.groupby(keyframes.video).transform("median"))).cumsum()


def _events(keyframes: pd.DataFrame, boxes: pd.DataFrame, keep_untracked: bool) -> pd.DataFrame:
    """Return the positions of the `first` and `last` keyframe of each event. `action` is -1 for a person's presence."""
    untracked = np.where(boxes.track.isna() & keep_untracked, np.arange(len(boxes)), -1)
    frames = keyframe_indices(keyframes, boxes).to_numpy()
    people = boxes[["track"]].assign(untracked=untracked, run=_run_numbers(keyframes).to_numpy()[frames])
    people = people.groupby(["run", "track", "untracked"], dropna=False, sort=False).ngroup().to_numpy()
    positions, actions = flatten_names(boxes.actions)
    rows, action = np.append(np.arange(len(boxes)), positions), np.append(np.full(len(boxes), -1), actions.codes)
    series = people[rows] * (len(actions.categories) + 1) + action + 1
    order = np.lexsort((frames[rows], series))
    frames, series, action = frames[rows][order], series[order], action[order]
    starts = (np.diff(series, prepend=-1) != 0) | (np.diff(frames, prepend=-1) > 1)
    return pd.DataFrame({"first": frames[starts], "last": frames[np.roll(starts, -1)], "action": action[starts]})


def _keyframes_for_missed_events(events: pd.DataFrame, keep: np.ndarray) -> list[int]:
    """Return the middle of each event that has no kept keyframe.

    Short events go first, as they often cover longer ones.
    """
    kept_before = np.append(0, np.cumsum(keep))
    missed = events[kept_before[events["last"] + 1] == kept_before[events["first"]]]
    added: list[int] = []
    for first, last in sorted(zip(missed["first"], missed["last"], strict=True), key=lambda ends: ends[1] - ends[0]):
        if bisect_left(added, first) == bisect_left(added, last + 1):
            insort(added, (first + last) // 2)
    return added
