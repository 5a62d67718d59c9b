"""Summary statistics of a dataset, which `check` and `prepare` report."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from actorlab.data.dataset import Dataset
from actorlab.data.tables import flatten_names, keyframe_indices, multi_hot

UNASSIGNED = "unassigned"
SPLITS = ("train", "val", "test", UNASSIGNED)
HEIGHT_BINS = (0, 16, 32, 64, 128, 256, 512)
CROWD_BINS = (0, 1, 2, 3, 5, 10, 20, 50, 100)


@dataclass(frozen=True)
class DatasetProfile:
    """A dataset's counts and histograms. The fields are the keys of `actorlab check --json`."""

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
    divided_groups: list[str]  # groups that span splits, as imported or with `split_by: video`
    left_out: dict[str, str]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> DatasetProfile:
        """Compute the statistics. The tables must have their columns, but their rows need not be valid."""
        videos, boxes = dataset.videos.drop_duplicates("video").set_index("video"), dataset.boxes
        splits = videos.split.fillna(UNASSIGNED)
        video_of = videos.index.get_indexer(boxes.video)
        positions, actions = flatten_names(boxes.actions)
        by_split = {}
        for split in (split for split in SPLITS if (splits == split).any()):
            counts = actions[np.append(splits == split, False)[video_of[positions]]].value_counts()
            by_split[split] = {name: int(counts.get(name, 0)) for name in dataset.classes}
        keyframe_of = keyframe_indices(dataset.keyframes, boxes).to_numpy()
        crowds = np.bincount(keyframe_of[keyframe_of >= 0], minlength=len(dataset.keyframes))
        splits_per_group = dataset.videos.groupby("group").split.nunique()
        return cls(
            videos=len(dataset.videos),
            keyframes=len(dataset.keyframes),
            boxes=len(boxes),
            ignore_regions=len(dataset.ignored),
            classes=dataset.class_counts(),
            classes_by_split=by_split,
            missing_from_split={split: [name for name, n in row.items() if not n] for split, row in by_split.items()},
            without_negatives=_without_negatives(dataset),
            box_heights=_histogram((boxes.y2 - boxes.y1) * np.append(videos.height, np.nan)[video_of], HEIGHT_BINS),
            people_per_keyframe=_histogram(pd.Series(crowds), CROWD_BINS),
            divided_groups=splits_per_group.index[splits_per_group > 1].tolist(),
            left_out=dataset.manifest.left_out,
        )

    def warnings(self) -> list[str]:
        """Describe what is not an error, but affects any score that is measured on this data."""
        notes = left_out_notes(self.left_out)
        notes += [
            f"The {split} split has no example of these classes: {', '.join(names)}."
            for split, names in self.missing_from_split.items()
            if names
        ]
        if names := self.without_negatives:
            notes.append(
                f"These classes have no negative example, because every labelled person has them: {', '.join(names)}. "
                "A model would predict them for everyone. Label some people who are not doing them."
            )
        if groups := self.divided_groups:
            notes.append(
                f"{len(groups)} groups have videos in several splits, which inflates scores: {', '.join(groups)}."
            )
        return notes


def left_out_notes(left_out: dict[str, str]) -> list[str]:
    """Turn a manifest's `left_out` into a sentence for each video."""
    return [f"Left out {video}: {why}." for video, why in left_out.items()]


def _without_negatives(dataset: Dataset) -> list[str]:
    """Return the classes that have no negative example among the people who may be trained on."""
    videos = dataset.videos.drop_duplicates("video")
    training = videos.video[~videos.split.isin(["val", "test"])]
    people = dataset.boxes[dataset.boxes.actions.notna() & dataset.boxes.video.isin(training)]
    positive, labelled = (
        multi_hot(people.actions, dataset.classes),
        replace(dataset, videos=videos).labelled_matrix(people),
    )
    lacking = positive.any(axis=0) & ~(labelled & ~positive).any(axis=0) & dataset.manifest.multi_label
    return [name for name, lacks in zip(dataset.classes, lacking, strict=True) if lacks]


def _histogram(values: pd.Series, bins: tuple[int, ...]) -> dict[str, int]:
    counts, _ = np.histogram(values.dropna().round(6), [*bins, np.inf])
    names = [str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in pairwise(bins)]
    return dict(zip([*names, f"{bins[-1]}+"], counts.tolist(), strict=True))
