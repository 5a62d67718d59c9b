"""`train.clips_per_class` and `train.epochs`: how much of the data is trained on, and for how long."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import action_task, sample_settings

from actorlab.core.errors import UserError
from actorlab.core.section import FINGERPRINT, fingerprint
from actorlab.data.dataset import Dataset, Manifest, PreparedDataset
from actorlab.data.tables import empty_table, from_multi_hot
from actorlab.models.action.train_set import ActionTrainSet, ActionTrainSettings, draw_clips, training_clips


def clips_of(actions, classes="abcd"):
    """A dataset in which video `n` has one person for each letter of `actions[n]`."""
    people = [(str(video), name) for video, names in enumerate(actions) for name in names]
    matrix = np.array([[name == one for one in classes] for _, name in people], bool).reshape(-1, len(classes))
    boxes = pd.DataFrame({"video": [video for video, _ in people], "actions": from_multi_hot(matrix, list(classes))})
    manifest = Manifest(sources=(), classes=dict.fromkeys(classes), multi_label=True)
    return Dataset(manifest, empty_table("videos"), empty_table("keyframes"), boxes)


def drawn_counts(actions, per_class, seed):
    videos = draw_clips(clips_of(actions), per_class, seed)
    return Counter(name for video in videos for name in set(actions[int(video)]))


def test_each_class_gets_its_number_of_clips_or_all_that_it_has():
    actions = ["aaa"] * 20 + ["b"] * 9 + ["c"] * 2 + [""]
    assert drawn_counts(actions, 5, seed=0) == {"a": 5, "b": 5, "c": 2}
    assert len({frozenset(draw_clips(clips_of(actions), 5, seed)) for seed in range(3)}) == 3


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_brings_the_common_one_with_it(seed):
    assert drawn_counts(["a"] * 30 + ["ad"] * 3, 2, seed) == {"a": 2, "d": 2}


@given(st.lists(st.text("abcd", max_size=3), max_size=20), st.integers(1, 5), st.integers(0, 9))
def test_draws_are_large_enough_nested_and_independent_of_table_order(actions, per_class, seed):
    dataset, totals = clips_of(actions), Counter(name for names in actions for name in set(names))
    counts, drawn = drawn_counts(actions, per_class, seed), draw_clips(dataset, per_class, seed)
    assert all(counts[name] >= min(per_class, total) for name, total in totals.items())
    assert set(drawn) <= set(draw_clips(dataset, per_class + 1, seed))
    backwards = replace(dataset, boxes=dataset.boxes[::-1]).of_classes(list("dcba"))
    assert draw_clips(backwards, per_class, seed) == drawn


@pytest.mark.parametrize(("final", "splits"), [(False, {"train"}), (True, {"train", "val"})])
def test_clips_are_drawn_from_the_splits_that_are_trained_on(prepared, final, splits):
    settings = ActionTrainSettings(clips_per_class=1, final=final)
    draws = [training_clips(prepared.dataset, settings, seed).videos for seed in range(10)]
    assert set(pd.concat(draws).split) == splits


def test_only_drawn_clips_are_trained_on_and_have_their_features_computed(prepared, tmp_path, caplog):
    overrides = "action.backbone.frozen_stages=all", "train.clips_per_class=1", "seed=1"
    with caplog.at_level(logging.INFO, "actorlab"):
        task, settings = action_task(prepared, *overrides, root=tmp_path)
    drawn, other = (set(training_clips(prepared.dataset, settings, seed).videos.video) for seed in (1, 0))
    assert {text.split()[0] for text in task.describe(np.arange(len(task.pool.loss_terms)))} == drawn != other
    assert len(list(tmp_path.glob("kept/*.safetensors"))) == len(drawn) + 2 < 6  # with both validation videos
    assert f"Training on {len(drawn)} of 4 clips" in caplog.text


def test_a_draw_from_videos_without_actions_is_refused(prepared):
    nobody = PreparedDataset(replace(prepared.dataset, boxes=prepared.dataset.boxes[:0]), prepared.entries)
    with pytest.raises(UserError, match="no labelled action"):
        ActionTrainSet.collect(nobody, ActionTrainSettings(clips_per_class=1), {}, None)


@pytest.mark.parametrize(
    ("epochs", "samples", "schedule"),
    [
        (None, 10, (1000, 50, (5, 800))),
        (2, 2001, (401, 20, (2, 320))),
        (1.1, 3000, (330, 16, (1, 264))),
        (1, 10, (100, 5, (1, 80))),
        (50, 10_000, (1000, 50, (5, 800))),
    ],
)
def test_epochs_shorten_the_whole_schedule(epochs, samples, schedule):
    settings = ActionTrainSettings(
        epochs=epochs, steps=1000, batch=10, warmup_steps=50, schedule="steps", drop_at=(5, 800)
    ).with_schedule_for(samples)
    assert (settings.steps, settings.warmup_steps, settings.drop_at) == schedule


def test_steps_is_the_limit_even_below_the_minimum():
    assert ActionTrainSettings(epochs=1, steps=20).with_schedule_for(5).steps == 20


@pytest.mark.parametrize("name", ["epochs", "clips_per_class"])
def test_a_setting_is_in_the_fingerprint_only_when_it_is_set(name):
    assert name not in sample_settings().train.model_dump(context=FINGERPRINT)
    assert len({fingerprint(sample_settings(f"train.{name}={value}").train) for value in ("null", 1, 2)}) == 3
    with pytest.raises(UserError, match=f"train.{name}: .*greater than"):
        sample_settings(f"train.{name}=0")
