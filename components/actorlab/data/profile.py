"""A picture of a dataset, in figures."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from actorlab.data.dataset import Dataset
from actorlab.data.tables import flatten_names, keyframe_indices, multi_hot

UNASSIGNED = "unassigned"
SPLITS = ("train", "val", "test", UNASSIGNED)
HEIGHT_STEPS = (0, 16, 32, 64, 128, 256, 512)
CROWD_STEPS = (0, 1, 2, 3, 5, 10, 20, 50, 100)


@dataclass(frozen=True)
class DatasetProfile:
    videos: int
    keyframes: int
    boxes: int
    ignore_regions: int
    classes: dict[str, int]
    classes_by_split: dict[str, dict[str, int]]
    missing_from_split: dict[str, list[str]]
    without_negatives: list[str]  # in a multi-label dataset: classes that every labelled person has
    box_heights: dict[str, int]  # in pixels
    people_per_keyframe: dict[str, int]
    divided_groups: list[str]  # on both sides of a split: an imported one, or ours with split_by: video
    left_out: dict[str, str]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> DatasetProfile:
        """The tables must have their columns, but need not be sound."""
        videos, boxes = dataset.videos.drop_duplicates("video").set_index("video"), dataset.boxes
        sides = videos.split.fillna(UNASSIGNED)
        video_of = videos.index.get_indexer(boxes.video)
        positions, actions = flatten_names(boxes.actions)
        by_split = {}
        for split in (split for split in SPLITS if (sides == split).any()):
            counts = actions[np.append(sides == split, False)[video_of[positions]]].value_counts()
            by_split[split] = {name: int(counts.get(name, 0)) for name in dataset.classes}
        keyframe_of = keyframe_indices(dataset.keyframes, boxes).to_numpy()
        crowds = np.bincount(keyframe_of[keyframe_of >= 0], minlength=len(dataset.keyframes))
        group_sides = dataset.videos.groupby("group").split.nunique()
        return cls(
            videos=len(dataset.videos),
            keyframes=len(dataset.keyframes),
            boxes=len(boxes),
            ignore_regions=len(dataset.ignored),
            classes=dataset.class_counts(),
            classes_by_split=by_split,
            missing_from_split={split: [name for name, n in row.items() if not n] for split, row in by_split.items()},
            without_negatives=_without_negatives(dataset),
            box_heights=_histogram((boxes.y2 - boxes.y1) * np.append(videos.height, np.nan)[video_of], HEIGHT_STEPS),
            people_per_keyframe=_histogram(pd.Series(crowds), CROWD_STEPS),
            divided_groups=group_sides.index[group_sides > 1].tolist(),
            left_out=dataset.manifest.left_out,
        )

    def warnings(self) -> list[str]:
        """What is no error, but bears on any figure from this data."""
        notes = left_out_notes(self.left_out)
        notes += [
            f"No {split} box has: {', '.join(names)}." for split, names in self.missing_from_split.items() if names
        ]
        if names := self.without_negatives:
            notes.append(
                f"These classes have no negative example, as everyone labelled for them does them: {', '.join(names)}. "
                "A model would say that everybody does. Label some people who do not."
            )
        if groups := self.divided_groups:
            notes.append(f"The split divides {len(groups)} groups, which flatters its scores: {', '.join(groups)}.")
        return notes


def left_out_notes(left_out: dict[str, str]) -> list[str]:
    return [f"Left out {video}: {why}." for video, why in left_out.items()]


def _without_negatives(dataset: Dataset) -> list[str]:
    """Among the people who may be trained on."""
    videos = dataset.videos.drop_duplicates("video")
    training = videos.video[~videos.split.isin(["val", "test"])]
    people = dataset.boxes[dataset.boxes.actions.notna() & dataset.boxes.video.isin(training)]
    does, labelled = multi_hot(people.actions, dataset.classes), replace(dataset, videos=videos).labelled_matrix(people)
    lacking = does.any(axis=0) & ~(labelled & ~does).any(axis=0) & dataset.manifest.multi_label
    return [name for name, lacks in zip(dataset.classes, lacking, strict=True) if lacks]


def _histogram(values: pd.Series, steps: tuple[int, ...]) -> dict[str, int]:
    counts, _ = np.histogram(values.dropna().round(6), [*steps, np.inf])
    names = [str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in pairwise(steps)]
    return dict(zip([*names, f"{steps[-1]}+"], counts.tolist(), strict=True))
