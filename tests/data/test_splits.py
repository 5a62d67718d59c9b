from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actorlab.core.errors import UserError
from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.splits import DataSettings, assign_splits, drop_leaked_videos, group_duplicate_videos


def dataset_of(count, split=None):
    names = [f"video-{n}" for n in range(count)]
    videos = pd.DataFrame({"video": names, "group": [f"film-{n // 3}" for n in range(count)], "split": split})
    nothing = pd.DataFrame({"video": pd.Series(dtype=str), "seconds": pd.Series(dtype=float)})
    return Dataset(Manifest(sources=("test",), classes={}, multi_label=True), videos, nothing, nothing)


@given(st.integers(0, 1000), st.integers(200, 400))
def test_groups_stay_whole_and_videos_stay_put(seed, count):
    settings = DataSettings(validation=0.3, split_seed=seed)
    before, after = (assign_splits(dataset_of(n), settings).videos for n in (count, 600))
    assert after.groupby("group").split.nunique().max() == 1
    assert before.split.tolist() == after.split[:count].tolist()
    assert 0.15 < (after.split == "val").mean() < 0.45


def test_by_video():
    videos = assign_splits(dataset_of(90), DataSettings(validation=0.5, split_by="video")).videos
    assert videos.groupby("group").split.nunique().max() == 2


def test_imported_splits_are_kept():
    whole = ["train", "val", "test"] * 20
    assert assign_splits(dataset_of(60, whole), DataSettings()).videos.split.tolist() == whole
    videos = assign_splits(dataset_of(120, ["train", "test"] * 60), DataSettings()).videos
    assert (set(videos.split[0::2]), set(videos.split[1::2])) == ({"train", "val"}, {"test"})


@pytest.mark.parametrize("share", [0.001, 0.15, 0.999])
def test_with_few_groups_each_split_has_one(share):
    sides = assign_splits(dataset_of(9), DataSettings(validation=share)).videos.split
    assert sorted(sides.value_counts()) == [3, 6]


def test_one_group_is_too_few():
    with pytest.raises(UserError, match="split_by to video"):
        assign_splits(dataset_of(3), DataSettings())


def imported(classes, numbers):
    """Each video is a group of its own, and has these classes and this import number."""
    dataset = dataset_of(len(classes))
    origins = dataset.videos[["video"]].assign(import_number=numbers, classes=[sorted(names) for names in classes])
    return replace(dataset, videos=dataset.videos.assign(group=None), origins=origins)


def classes_in_each_split(classes, held_out):
    sides = [[names for names, held in zip(classes, held_out, strict=True) if held == side] for side in (0, 1)]
    return [len(set().union(*side)) for side in sides]


CLASSES = st.lists(st.sets(st.sampled_from("abcde"), max_size=3), min_size=2, max_size=8)


@given(CLASSES, st.integers(0, 100))
def test_as_many_classes_as_can_be_are_in_both_splits(classes, seed):
    sides = assign_splits(imported(classes, 1), DataSettings(split_seed=seed)).videos.split
    every_split = [held for held in product((0, 1), repeat=len(classes)) if 0 < sum(held) < len(held)]
    assert classes_in_each_split(classes, sides == "val") == max(
        classes_in_each_split(classes, held) for held in every_split
    )


@given(CLASSES, CLASSES, st.booleans())
def test_later_imports_move_no_video(first, later, one_by_one):
    classes = first + later
    numbers = list(range(1, len(classes) + 1)) if one_by_one else [1] * len(first) + [2] * len(later)
    before, after = (
        assign_splits(imported(classes[:n], numbers[:n]), DataSettings()).videos.split.tolist()
        for n in (len(first), len(classes))
    )
    assert after[: len(first)] == before


def test_a_later_import_brings_the_classes_that_validation_lacks():
    dataset = imported([{"a", "b"}, {"a"}, {"a"}, {"b"}], [1, 1, 2, 2])
    sides = assign_splits(dataset, DataSettings(validation=1e-6)).videos.split
    assert sides.tolist() == ["train", "val", "train", "val"]


def test_a_dataset_of_version_1_keeps_the_split_that_it_had():
    videos = assign_splits(dataset_of(90), DataSettings()).videos
    assert videos.group[videos.split == "val"].unique().tolist() == [f"film-{n}" for n in (1, 3, 8, 14, 28, 29)]


def copies(splits, start=np.nan, end=np.nan):
    """The first two videos are one file."""
    dataset = dataset_of(len(splits), splits)
    dataset = replace(dataset, videos=dataset.videos.assign(group=None, start=start, end=end))
    return dataset, {video: max(video, "video-1") for video in dataset.videos.video}


@pytest.mark.parametrize("seed", range(8))
def test_our_split_keeps_copies_together(seed):
    dataset, contents = copies([None] * 3)
    sides = assign_splits(group_duplicate_videos(dataset, contents), DataSettings(split_seed=seed)).videos.split
    assert sides[0] == sides[1] != sides[2]


@pytest.mark.parametrize(("other", "left_out"), [("val", "video-1"), ("test", "video-0")])
def test_a_file_in_two_imported_splits_stays_in_one(other, left_out):
    kept = drop_leaked_videos(*copies(["train", other, "train", other]))
    assert list(kept.manifest.left_out) == [left_out] and left_out not in kept.videos.video.tolist()


def test_parts_of_one_file_leak_only_if_they_overlap():
    assert len(drop_leaked_videos(*copies(["train", "val"], [np.nan, 10], [10, np.nan])).videos) == 2
    with pytest.raises(UserError, match=r"Every val video is a copy.*same file as the train video video-0"):
        drop_leaked_videos(*copies(["train", "val"], [np.nan, 9], [10, np.nan]))


def test_subsampling_starts_in_the_middle_and_keeps_short_videos():
    keyframes = pd.DataFrame({"video": ["long"] * 27 + ["short"] * 3, "seconds": [*range(27), *range(3)]}).astype(
        {"seconds": float}
    )
    thinned = replace(dataset_of(0), keyframes=keyframes).subsample(10)
    assert thinned.keyframes.to_numpy().tolist() == [["long", 5], ["long", 15], ["long", 25], ["short", 1]]
