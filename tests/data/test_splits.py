from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actorlab.components.data.dataset import Dataset, Manifest
from actorlab.components.data.splits import DataSettings, assign_splits
from actorlab.components.errors import UserError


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


def test_too_few_groups_gets_a_share_that_works():
    with pytest.raises(UserError, match="Set it to") as error:
        assign_splits(dataset_of(9), DataSettings(validation=0.001))
    share = float(str(error.value).split("Set it to ")[1].split()[0])
    assert (assign_splits(dataset_of(9), DataSettings(validation=share)).videos.split == "val").sum() == 3


def test_thinning_starts_in_the_middle_and_keeps_short_videos():
    keyframes = pd.DataFrame({"video": ["long"] * 27 + ["short"] * 3, "seconds": [*range(27), *range(3)]}).astype(
        {"seconds": float}
    )
    thinned = replace(dataset_of(0), keyframes=keyframes).thinned(10)
    assert thinned.keyframes.to_numpy().tolist() == [["long", 5], ["long", 15], ["long", 25], ["short", 1]]
