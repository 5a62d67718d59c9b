"""Running a model over people, for validation, evaluation and prediction alike."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from actorlab.components.action.batches import Batch, People, Pick
from actorlab.components.hardware import Hardware
from actorlab.components.video.clips import View

PEOPLE_PER_BATCH = 8


@torch.no_grad()
def action_scores(
    model: nn.Module,
    people: People,
    labelled: np.ndarray,
    multi_label: bool,
    hardware: Hardware,
    on_progress: Callable[[int], object] = lambda people_done: None,
) -> np.ndarray:
    """Probabilities of (people, classes), which are 0 where `labelled`, of that shape, is False."""
    batch_of_keyframe = (np.cumsum(people.counts) - people.counts) // PEOPLE_PER_BATCH
    batches = np.split(np.arange(len(people.counts)), np.flatnonzero(np.diff(batch_of_keyframe)) + 1)
    logits = torch.zeros(labelled.shape)
    for rows, batch in hardware.prefetch(partial(_read, people), batches if len(labelled) else []):
        with hardware.autocast():
            logits[rows] = model(*batch.to(hardware.device)).cpu()
        on_progress(len(rows))
    logits.masked_fill_(torch.from_numpy(~labelled), -torch.inf)
    # In single precision, confident scores would round to 1 and tie.
    return (logits.double().sigmoid() if multi_label else logits.double().softmax(1)).numpy()


def _read(people: People, keyframes: np.ndarray) -> tuple[np.ndarray, Batch]:
    picks = [Pick(rows, View.fixed(people.clip, len(rows))) for rows in map(people.rows_of, keyframes)]
    return np.concatenate([pick.rows for pick in picks]), people.read(picks)
