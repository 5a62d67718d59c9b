"""Choosing keyframes among the labelled frames, without losing an event."""

import logging
from bisect import bisect_left, insort

import numpy as np
import pandas as pd

from actorlab.components.data.dataset import Dataset
from actorlab.components.data.name_lists import flatten
from actorlab.components.data.tables import keyframe_numbers
from actorlab.components.video.timeline import TOLERANCE

log = logging.getLogger(__name__)


def thinned(dataset: Dataset, interval: float, interpolated: bool, required: pd.DataFrame) -> Dataset:
    """Keep the first keyframe in each `interval` seconds, one in each event that those miss, and the `required` ones.

    An event is a person's unbroken presence, or the unbroken run of one of their actions. `interpolated` says that
    the labels list every frame, whether or not anyone drew on it. There, a box with no track was drawn on one frame,
    and a video that has only such boxes says nothing about its other frames.
    """
    dataset = dataset.at(dataset.keyframes)
    keyframes, events = dataset.keyframes, _events(dataset, interpolated)
    keep = ~keyframes.assign(seconds=(keyframes.seconds + TOLERANCE) // (interval or 1)).duplicated() | (not interval)
    keep = keep.to_numpy() | (keyframe_numbers(required, keyframes) >= 0).to_numpy()
    if interpolated:
        keep &= ~_undrawn(dataset, events)
    regular = keep.sum()
    keep[_frames_for_missed(events, keep)] = True
    if not keep.all():
        added = f", of which {keep.sum() - regular} are for events between the others" if keep.sum() > regular else ""
        log.info("Kept %d of %d labelled frames as keyframes%s.", keep.sum(), len(keep), added)
    return dataset.at(keyframes[keep])


def _events(dataset: Dataset, interpolated: bool) -> pd.DataFrame:
    """The `first` and `last` keyframe number of each event. `action` is -1 for a person's presence."""
    boxes = dataset.boxes
    # A box with no track is an event of its own, or else one of the video's untracked people.
    own = np.where(boxes.track.isna() & interpolated, np.arange(len(boxes)), -1)
    people = boxes.assign(own=own).groupby(["video", "track", "own"], dropna=False, sort=False).ngroup().to_numpy()
    positions, actions = flatten(boxes.actions)
    rows, action = np.append(np.arange(len(boxes)), positions), np.append(np.full(len(boxes), -1), actions.codes)
    frames = keyframe_numbers(dataset.keyframes, boxes).to_numpy()[rows]
    series = people[rows] * (len(actions.categories) + 1) + action + 1
    order = np.lexsort((frames, series))
    frames, series, action = frames[order], series[order], action[order]
    starts = (np.diff(series, prepend=-1) != 0) | (np.diff(frames, prepend=-1) > 1)
    return pd.DataFrame({"first": frames[starts], "last": frames[np.roll(starts, -1)], "action": action[starts]})


def _undrawn(dataset: Dataset, events: pd.DataFrame) -> np.ndarray:
    """For each keyframe, whether it is an empty one of a video whose people are all drawn on single frames."""
    videos, present = dataset.keyframes.video, events[events.action < 0]
    tracked = videos[present["first"][present["last"] > present["first"]]].unique()
    undrawn = (videos.isin(videos[present["first"]].unique()) & ~videos.isin(tracked)).to_numpy(copy=True)
    undrawn[present["first"]] = False
    return undrawn


def _frames_for_missed(events: pd.DataFrame, keep: np.ndarray) -> list[int]:
    """The middle of each event that has no kept keyframe. The shortest go first, as they often serve the longer."""
    kept_before = np.append(0, np.cumsum(keep))
    missed = events[kept_before[events["last"] + 1] == kept_before[events["first"]]]
    added: list[int] = []
    for first, last in sorted(zip(missed["first"], missed["last"], strict=True), key=lambda ends: ends[1] - ends[0]):
        if bisect_left(added, first) == bisect_left(added, last + 1):
            insort(added, (first + last) // 2)
    return added
