"""Which boxes are trained on, how often they are drawn, and the views that are taken of them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import Recorder, action_task, sample_settings

from actorlab.core.errors import UserError
from actorlab.data.classes import rename_classes
from actorlab.data.dataset import PreparedDataset
from actorlab.models.action import feature_cache
from actorlab.models.action.batches import ClipSample, KeyframeIndex, PixelReader
from actorlab.models.action.evaluator import ActionEvaluator
from actorlab.models.action.model import ActionModel
from actorlab.models.action.train_set import ActionTrainSet, balance_weights, imbalance
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.training.loop import train
from actorlab.video.clips import ClipSettings, CropParams, ViewSpec

FROZEN = "action.backbone.frozen_stages=all"


def test_balancing_goes_from_120_to_10_in_clips_with_several_actions():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.geomspace(3, 3 / 120, 14), (20_000, 14))
    weights = balance_weights(counts, np.ones(len(counts)), 10)
    assert (imbalance(counts, np.ones(len(counts))), imbalance(counts, weights)) == pytest.approx((120, 10), rel=0.1)


def test_a_ratio_out_of_reach_is_approached_without_starving_the_rest():
    counts = np.array([[20, 1]] + [[1, 0]] * 99)
    weights = balance_weights(counts, np.ones(100), 10)
    assert imbalance(counts, weights) < 24
    assert weights[1:].sum() / weights.sum() > 0.4


def test_detected_boxes_take_their_actions_by_overlap(prepared):
    dataset = prepared.dataset.at_keyframes(prepared.dataset.keyframes[:1])
    boxes = dataset.boxes[:2].assign(x1=[0.1, 0.5], x2=[0.2, 0.6], y1=0.1, y2=0.5)
    dataset = replace(
        dataset, boxes=boxes.assign(actions=boxes.actions.mask(boxes.x1 > 0.3)), ignored=boxes[:1].assign(x1=0.8, x2=1)
    )
    # On someone; beside them; on someone whose actions are unknown; ignored; and unsure.
    lefts = np.array([0.12, 0.15, 0.5, 0.85, 0.1])
    proposals = boxes.iloc[[0] * 5].assign(x1=lefts, x2=lefts + 0.1, score=[0.9, 0.9, 0.9, 0.9, 0.8])
    train_set = ActionTrainSet.collect(
        PreparedDataset(dataset, prepared.entries), sample_settings("train.detected=0.9").train, {}, proposals
    )
    assert train_set.people.x1.tolist() == [0.1, 0.12, 0.15]
    assert train_set.actions.tolist() == [*dataset.action_matrix()[[0, 0]].tolist(), [False] * 7]


def test_interaction_sees_each_person_once(prepared):
    found = ground_truth_boxes(prepared.dataset).assign(x2=lambda boxes: boxes.x2 + 0.001)
    task, _ = action_task(prepared, "action.interaction={blocks: P, width: 8}", "train.detected=0.5", proposals=found)
    assert task.pool.loss_terms.tolist() == action_task(prepared)[0].pool.loss_terms.tolist()
    assert task.load(np.arange(24), [0]).inputs.actor_index.counts.tolist() == task.pool.loss_terms.tolist()


def test_a_single_label_model_learns_that_a_false_box_does_nothing(prepared):
    motions = prepared.dataset.of_classes(prepared.dataset.classes[:4])
    single = PreparedDataset(
        replace(motions, manifest=motions.manifest.model_copy(update={"multi_label": False})), prepared.entries
    )
    false = ground_truth_boxes(motions)[:1].assign(y1=0.0, y2=0.05)
    task, _ = action_task(single, "train.detected=0.5", "train.batch_of=boxes", proposals=false)
    batch = task.load(np.array([len(task.pool.loss_terms) - 1]), [0])
    assert batch.actions.tolist() == [[False] * 4 + [True]]
    model = ActionModel(task.card, task.build_model().eval(), task.card.hardware())
    assert model.probabilities(false, prepared.entries).sum() == pytest.approx(0.8, abs=0.1)


def test_an_extra_dataset_teaches_only_the_classes_that_it_shares(prepared):
    other = rename_classes(prepared.dataset.of_videos(["train-00"]), {"jump": "hop"})
    extras, settings = (
        {"more": PreparedDataset(other, prepared.entries)},
        sample_settings("train.extra_data={more: 2}").train,
    )
    train_set = ActionTrainSet.collect(prepared, settings, extras, None)
    theirs = train_set.people.source == 1
    assert train_set.labelled[theirs].all(axis=0).tolist() == [name != "jump" for name in prepared.dataset.classes]
    keyframes = KeyframeIndex(train_set.people)
    weights = train_set.sample_pool(keyframes, settings, 16).weights
    assert (len(weights), weights[np.unique(keyframes.keyframe_of[theirs])].sum() / weights.sum()) == (
        30,
        pytest.approx(2 / 3),
    )


def test_a_class_that_no_training_video_is_labelled_for_is_refused(prepared):
    dataset = prepared.dataset.with_manifest(classes=prepared.dataset.manifest.classes | {"fly": None})
    with pytest.raises(UserError, match=r"No training video is labelled for \['fly'\]"):
        ActionTrainSet.collect(PreparedDataset(dataset, prepared.entries), sample_settings().train, {}, None)


@pytest.mark.usefixtures("process_group")
def test_a_final_training_uses_validation_and_keeps_its_last_weights(prepared, tmp_path):
    task, settings = action_task(prepared, "train.final=true", "train.steps=4", "train.validate_every=2")
    assert len(task.pool.loss_terms) == 6 * 6
    assert train(task, settings, 0, tmp_path, reports := Recorder()).name == "model-4"
    assert "train/val_map" not in reports[4]
    task.card.require_valid_evaluation(prepared, task.card.store, "test")
    with pytest.raises(UserError, match="trained on 2 of the val videos"):
        task.card.require_valid_evaluation(prepared, task.card.store, "val")


def test_jitter_moves_each_edge_by_up_to_its_share():
    boxes = np.tile([0.2, 0.2, 0.4, 0.8], (500, 1))
    moves = CropParams.for_view(ClipSettings(expand=1, jitter=0.1), ViewSpec(32, seed=(0,)), boxes).people - boxes
    assert np.abs(moves).max(axis=0) == pytest.approx([0.02, 0.06, 0.02, 0.06], rel=0.02)


@pytest.mark.parametrize("flip", [False, True])
def test_a_roi_frames_what_the_crop_shows(prepared, flip):
    table = prepared.dataset.boxes[:1].assign(x1=0.1, y1=0.2, x2=0.4, y2=0.6)
    input_spec, samples = (
        action_task(prepared, "clip.expand=1")[0].card.input_spec,
        [ClipSample(0, np.arange(1), ViewSpec(48, flip))],
    )
    crop = PixelReader(KeyframeIndex(table), prepared.entries, input_spec).read(samples).clips[0]
    whole = PixelReader(KeyframeIndex(table), prepared.entries, input_spec._replace(whole_frames=True))
    frames = whole.read([samples[0]._replace(view=ViewSpec(120, flip))])
    _, x1, y1, x2, y2 = frames.rois[0][0].round().int()
    assert frames.clips[0][0, :, y1:y2, x1:x2].equal(crop)


def test_flip_and_scale_testing_averages_the_views(prepared):
    task, _ = action_task(prepared)
    network, everyone = task.build_model().eval(), ground_truth_boxes(prepared.dataset)[:4]
    network.classifier.bias.data = torch.tensor([9.0, -9, 0, 0, 0, 0, 0])

    def probabilities(**clip):
        card = task.card.model_copy(update={"clip": task.card.clip.model_copy(update=clip)})
        return ActionModel(card, network, card.hardware()).probabilities(everyone, prepared.entries)

    assert probabilities(test_size=(16, 48)) == pytest.approx(
        (probabilities(test_size=(16,)) + probabilities(test_size=(48,))) / 2
    )
    assert probabilities(test_flip=True)[:, :2] == pytest.approx(0.5, abs=0.01)  # left in a mirror is right


@pytest.mark.parametrize(
    "parts",
    [
        ("action.scene=none",),
        ("action.scene=transformer", "action.actor=roi"),
        ("action.temporal=motion", "action.centre=true"),
    ],
)
def test_a_frozen_backbone_runs_once_and_gives_the_same_scores(prepared, tmp_path, monkeypatch, parts):
    task, _ = action_task(prepared, FROZEN, *parts, root=tmp_path)
    model, everyone = (
        ActionModel(task.card, task.build_model().eval(), task.card.hardware()),
        ground_truth_boxes(prepared.dataset)[:30],
    )
    live = model.probabilities(everyone, prepared.entries)
    assert model.probabilities(everyone, prepared.entries, cache_dir=tmp_path / "kept") == pytest.approx(live, abs=1e-4)

    monkeypatch.delattr(feature_cache, "_EncodeVideos")
    another_head, _ = action_task(prepared, FROZEN, *parts, "action.hidden=[8]", "train.lr=1", root=tmp_path)
    network = another_head.build_model()
    network.encoder.forward = None
    assert another_head.summed_loss(network, another_head.load(np.arange(3), [0])) > 0
    with pytest.raises(NameError, match="_EncodeVideos"):
        action_task(prepared, FROZEN, *parts, "clip.expand=2", root=tmp_path)


def test_standardised_features(prepared):
    task, _ = action_task(prepared, FROZEN, "action.standardise=true", "action.temporal=motion", "train.views=1")
    _, actors = task.build_model()(task.load(np.arange(24), [0]).inputs)
    assert actors.mean(0).abs().max() < 1e-3
    assert actors.std(0, correction=0).max().item() == pytest.approx(1, abs=1e-3)


def test_scoring_fewer_classes_than_the_model_knows(prepared, tmp_path):
    task, _ = action_task(prepared)
    model, truth = (
        ActionModel(task.card, task.build_model().eval(), task.card.hardware()),
        prepared.dataset.of_split("val"),
    )
    (tmp_path / "two.pbtxt").write_text('item { name: "stand" id: 4 }\nitem { name: "jump" id: 9 }')
    results = []
    for classes in ("null", "two.pbtxt"):
        scored = sample_settings(f"evaluate.classes={classes}").evaluate.scored_classes(truth.classes, tmp_path)
        evaluator = ActionEvaluator(
            truth, scored, "ava", task.card.classes, ground_truth_boxes(truth), prepared.entries
        )
        predictions, _ = evaluator.predictions(evaluator.probabilities(model))
        results.append(predictions.metrics.per_class)
    assert results[1] == {name: results[0][name] for name in ("jump", "stand")}
    assert predictions.by_size() == {"extra small": {"people": len(truth.boxes), "map": predictions.metrics.map}}
