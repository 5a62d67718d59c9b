import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import action_task

from actorlab.core.errors import UserError
from actorlab.models.action.card import flipped_class_indices
from actorlab.models.action.heads.losses import ActionObjective
from actorlab.models.action.model import ActionModel
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.video.clips import ClipSettings
from actorlab.video.store import StoredVideo


def test_losses_skip_classes_that_were_not_labelled():
    logits = torch.tensor([[0.0, math.log(3), 50.0]])
    actions, labelled = torch.tensor([[False, True, False]]), torch.tensor([[True, True, False]])
    assert ActionObjective((), (0, 1, 2)).loss(logits, actions, labelled).item() == pytest.approx(
        -math.log(1 / 2 * 3 / 4) / 3
    )
    assert ActionObjective((0, 1, 2), ()).loss(logits, actions, labelled).item() == pytest.approx(-math.log(3 / 4))


def test_aias_loss_by_hand():
    """A softmax over two poses, which gives the right one 3/4, and two sigmoids."""
    logits, labelled = torch.tensor([[0.0, math.log(3), 0, math.log(4)]]), torch.ones(1, 4, dtype=bool)
    objective, actions = ActionObjective((0, 1), (2, 3), focal=True), torch.tensor([[False, True, True, False]])
    expected = -1.2 * 0.25**2 * math.log(0.75) - 0.5**2 * math.log(0.5) - 0.8**2 * math.log(0.2)
    assert objective.loss(logits, actions, labelled).item() == pytest.approx(expected)
    assert objective.probabilities(logits, labelled)[0].tolist() == pytest.approx([0.25, 0.75, 0.5, 0.8])


def test_a_crowd_shares_one_decode_and_one_scene(prepared, monkeypatch):
    decodes, planes = [], StoredVideo.planes
    monkeypatch.setattr(StoredVideo, "planes", lambda *given: decodes.append(given) or planes(*given))
    task, _ = action_task(prepared)
    inputs = task.load(np.array([0, 7]), [0]).inputs.inputs
    first, second = task.pool.loss_terms[[0, 7]]
    assert (len(decodes), len(inputs.clips), inputs.clips.dtype) == (2, first + second + 2, torch.uint8)


def test_a_persons_score_does_not_depend_on_the_batch(prepared):
    task, _ = action_task(prepared)
    model, people = (
        ActionModel(task.card, task.build_model().eval(), task.card.hardware()),
        ground_truth_boxes(prepared.dataset)[:40],
    )
    assert model.probabilities(people, prepared.entries)[-1:] == pytest.approx(
        model.probabilities(people[-1:], prepared.entries), abs=1e-6
    )


def test_a_flip_swaps_the_labels_with_the_picture(prepared):
    task, _ = action_task(prepared, "train.batch_of=boxes", "clip.expand=1", "clip.scene_zoom=1")
    plain_task, _ = action_task(prepared, "train.batch_of=boxes", "clip.expand=1", "clip.flip=false")
    walker = np.flatnonzero(prepared.dataset.of_split("train").action_matrix()[:, 0])[:1]
    plain, seen = plain_task.load(walker, [0]).inputs.inputs.clips[0], set()
    for seed in range(8):
        batch = task.load(walker, [seed])
        walks_left, walks_right = batch.actions[0, :2].tolist()
        assert walks_left != walks_right
        assert torch.equal(batch.inputs.inputs.clips[0], plain if walks_left else plain.flip(2))
        seen.add(walks_left)
    assert seen == {True, False}


def test_people_whose_actions_were_not_labelled_are_not_trained_on(prepared):
    boxes = prepared.dataset.boxes
    unlabelled = replace(prepared.dataset, boxes=boxes.assign(actions=boxes.actions.mask(boxes.track == 0)))
    everyone, some = (action_task(replace(prepared, dataset=one))[0] for one in (prepared.dataset, unlabelled))
    assert (everyone.pool.loss_terms - some.pool.loss_terms == 1).all()
    assert torch.equal(
        some.load(np.array([0]), [0]).actions.any(dim=1), torch.ones(some.pool.loss_terms[0], dtype=bool)
    )


def test_crowded_clips_are_capped(prepared):
    task, _ = action_task(prepared, "action.max_people=2")
    assert len(task.load(np.array([0]), [0]).actions) == task.pool.loss_terms[0] == 2


def test_classes_that_name_a_side_must_be_paired():
    classes = ["Turn_Left", "turnRight", "stand upright"]
    with pytest.raises(UserError, match=r"mislabel \['Turn_Left', 'turnRight'\]"):
        flipped_class_indices(classes, ClipSettings())
    with pytest.raises(UserError, match=r"names \['sit'\]"):
        flipped_class_indices(classes, ClipSettings(flip_swaps=[("Turn_Left", "sit")]))
    assert flipped_class_indices(classes, ClipSettings(flip_swaps=[classes[:2]])).tolist() == [1, 0, 2]
    assert flipped_class_indices(classes, ClipSettings(flip=False)).tolist() == [0, 1, 2]
