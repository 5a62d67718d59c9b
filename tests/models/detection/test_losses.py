"""Against values worked out by hand and with plain loops."""

import math
from itertools import permutations

import pytest
import torch

from actorlab.models.detection.rcnn.heads import SetPredictions, class_loss, emd_loss, undo_smoothing
from actorlab.models.detection.rcnn.rpn import anchor_labels
from actorlab.models.detection.rcnn.targets import PictureLabels, set_targets, subsample_labels


def logits_of(*probabilities):
    return torch.tensor([[math.log(1 - p), math.log(p)] for p in probabilities])


def truth(people=(), ignored=()):
    return PictureLabels(*(torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4) for boxes in (people, ignored)))


def test_emd_by_hand():
    """One person, whom the second prediction fits: the background slot adds no box loss."""
    sets = SetPredictions(logits_of(0.2, 0.9)[None], torch.tensor([[[9.0, 9, 9, 9], [1.5, 0, 3, 0]]]))
    wanted = torch.tensor([[[1.0, 0, 0, 0], [0, 0, 0, 0]]])
    expected = -math.log(0.9) + 0.5 * 0.5**2 + (3 - 0.5) - math.log(0.8)
    assert emd_loss(sets, torch.tensor([[True, False]]), wanted, kd=0).item() == pytest.approx(expected)


@pytest.mark.parametrize("instances", [1, 2, 3])
@pytest.mark.parametrize("kd", [0, 0.1])
def test_emd_with_plain_loops(instances, kd):
    torch.manual_seed(instances)
    logits, deltas, wanted = (2 * torch.randn(30, instances, width) for width in (2, 4, 4))
    present = torch.rand(30, instances) < 0.6

    def cost(row, guess, slot):
        probabilities = [math.exp(logit) for logit in logits[row, guess].tolist()]
        probabilities, label = [p / sum(probabilities) for p in probabilities], int(present[row, slot])
        teacher = [math.exp((0.99 if kind == label else 0.01) / 20) for kind in (0, 1)]
        teacher = [share / sum(teacher) for share in teacher]
        divergence = sum(q * math.log(q / p) for q, p in zip(teacher, probabilities, strict=True))
        errors = (deltas[row, guess] - wanted[row, slot]).abs().tolist()
        box = sum(error**2 / 2 if error < 1 else error - 0.5 for error in errors)
        return -(1 - kd) * math.log(probabilities[label]) + kd * divergence + label * box

    expected = [
        min(sum(cost(row, *pair) for pair in enumerate(slots)) for slots in permutations(range(instances)))
        for row in range(30)
    ]
    assert emd_loss(SetPredictions(logits, deltas), present, wanted, kd).tolist() == pytest.approx(expected, rel=1e-4)


def test_kd_leaves_two_classes_apart():
    """With the factor that KD's own code uses, the best score for a person would be under 0.6."""
    probabilities = torch.linspace(0.001, 0.999, 999)
    logits = logits_of(*probabilities.tolist())
    person, background = (
        probabilities[class_loss(logits, torch.tensor(label), 0.1).argmin()] for label in (True, False)
    )
    assert (person.item(), background.item()) == pytest.approx((0.951, 0.049), abs=1e-3)
    assert undo_smoothing(torch.stack([background, person]), 0.1).tolist() == pytest.approx([0, 0.949], abs=1e-3)


def test_a_proposal_takes_its_two_nearest_people_and_only_the_first_faces_the_stage():
    people = [[3, 0, 13, 10], [1, 0, 11, 10], [50, 0, 60, 10]]  # IoU 0.54, 0.82 and 0 with the first proposal
    proposals = torch.tensor([[0.0, 0, 10, 10], [52, 0, 62, 10], [90, 0, 99, 10]])
    early, late, last = (set_targets(proposals, truth(people), 2, threshold) for threshold in (0.5, 0.7, 0.9))
    assert early.present.tolist() == [[True, True], [True, False], [False, False]]
    assert late.present.tolist() == [[True, True], [False, False], [False, False]]
    assert not last.present.any()
    assert early.people[0].tolist() == [people[1], people[0]]


def test_ignore_regions_are_neither_people_nor_background():
    """They go by the share of the box that is inside, and a labelled person inside one still counts."""
    scene = truth(people=[[0, 0, 10, 10]], ignored=[[0, 0, 100, 100]])
    boxes = torch.tensor([[0.0, 0, 10, 10], [40, 40, 50, 50], [94, 0, 104, 10], [96, 0, 106, 10]])
    assert set_targets(boxes, scene, 2, 0.5).labels.tolist() == [1, -1, -1, 0]
    assert anchor_labels(boxes, scene)[0].tolist() == [1, -1, -1, 0]


def test_everyone_in_a_crowd_gets_an_anchor():
    anchors = torch.tensor([[20.0 * n, 0, 20 * n + 10, 10] for n in range(201)])
    labels, nearest = anchor_labels(anchors, truth([[20 * n, 0, 20 * n + 2, 10] for n in range(200)]))
    assert (labels.tolist(), nearest[:200].tolist()) == ([1] * 200 + [0], list(range(200)))


@pytest.mark.parametrize(("people", "background", "expected"), [(50, 50, [8, 8]), (3, 50, [13, 3]), (50, 2, [2, 8])])
def test_at_most_half_of_the_samples_are_people(people, background, expected):
    labels = torch.tensor([1] * people + [-1] * 40 + [0] * background)
    assert labels[subsample_labels(labels, 16).unique()].bincount().tolist() == expected
