"""The EMD loss of a set prediction, with teacher-free KD regularisation on its class logits."""

import math
from itertools import permutations

import torch
from torch import Tensor
from torch.nn import functional

from actorlab.models.detection.rcnn.heads import Sets

TEACHER_ACCURACY, TEMPERATURE = 0.99, 20
# What the softened teacher gives the wrong one of two classes: 0.488.
TEACHER_DOUBT = 1 / (1 + math.exp((2 * TEACHER_ACCURACY - 1) / TEMPERATURE))


def class_loss(logits: Tensor, present: Tensor, kd: float) -> Tensor:
    """(1 - kd) CE + kd KL(teacher, prediction), for logits of (..., 2).

    The KL is a plain sum for each sample. KD's own code divides it by the number of classes and multiplies it by
    100, which is mild for 100 classes but would all but erase the labels of two.
    """
    background, person = logits.log_softmax(-1).unbind(-1)
    right, wrong = torch.where(present, person, background), torch.where(present, background, person)
    sure, doubt = 1 - TEACHER_DOUBT, TEACHER_DOUBT
    divergence = sure * (math.log(sure) - right) + doubt * (math.log(doubt) - wrong)
    return (1 - kd) * -right + kd * divergence


def without_smoothing(scores: Tensor, kd: float) -> Tensor:
    """KD teaches background to score about kd / 2, which would pass for a faint person. This moves it back to 0."""
    floor = kd * TEACHER_DOUBT
    return ((scores - floor) / (1 - floor)).clamp(min=0)


def emd_loss(sets: Sets, present: Tensor, deltas: Tensor, kd: float) -> Tensor:
    """For each proposal, the cost of the cheapest way to pair its predictions with its slots."""
    guessed, wanted = torch.broadcast_tensors(sets.deltas[:, :, None], deltas[:, None])
    misfit = functional.smooth_l1_loss(guessed, wanted, reduction="none")
    # (proposals, predictions, slots)
    costs = class_loss(sets.logits[:, :, None], present[:, None], kd) + misfit.sum(3) * present[:, None]
    pairings = permutations(range(present.shape[1]))
    totals = [torch.stack([costs[:, n, slot] for n, slot in enumerate(pairing)]).sum(0) for pairing in pairings]
    return torch.stack(totals).min(0).values
