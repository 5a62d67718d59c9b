"""Training an action model, as a task for the one loop."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from pydantic import Field
from torch import nn
from torch.nn import functional

from actorlab.components.action.batches import Batch, People, Pick
from actorlab.components.action.mirroring import mirrored_classes
from actorlab.components.action.saved import ModelCard
from actorlab.components.action.scoring import action_scores
from actorlab.components.data.dataset import Dataset
from actorlab.components.data.prepared import Prepared
from actorlab.components.data.tables import KEYFRAME
from actorlab.components.errors import UserError
from actorlab.components.hardware import Hardware
from actorlab.components.metrics.frame_map import frame_map
from actorlab.components.training.sampling import Pool
from actorlab.components.training.settings import TrainSettings
from actorlab.components.video.clips import View


class ActionTrainSettings(TrainSettings):
    batch_of: Literal["boxes", "clips"] = Field("boxes", description="What `batch` counts")


class LabelledBatch(NamedTuple):
    inputs: Batch
    actions: torch.Tensor  # bool (people, classes)
    labelled: torch.Tensor  # where `actions` is known


class ActionTask:
    """A sample is one box, or one keyframe with its people, as `train.batch_of` says."""

    unit, score_name = "boxes", "map"

    def __init__(self, prepared: Prepared, card: ModelCard, train: ActionTrainSettings) -> None:
        self.card = card
        dataset, clip, action = prepared.dataset, card.clip, card.action
        training = _with_actions(dataset, "train")
        training = replace(training, boxes=training.boxes[training.boxes.actions.notna()])
        self._people = People(training.boxes, prepared.entries, clip, action.scene)
        self._actions, self._labelled = (training.action_matrix(), training.labelled_matrix(training.boxes.video))
        self._mirrored = mirrored_classes(dataset.classes, clip)
        self._by_box = train.batch_of == "boxes"
        self.pool = Pool(
            np.ones(len(training.boxes), int) if self._by_box else np.minimum(self._people.counts, action.max_people)
        )

        self._validation = _with_actions(dataset, "val").at_most(train.validation_keyframes)
        self._entries = prepared.entries
        card.build(download=False)  # so that bad settings are refused before any worker starts

    def build_model(self) -> nn.Module:
        return self.card.build(download=True)

    def lr_scale(self, parameter_name: str) -> float:
        return self.card.action.backbone_lr if parameter_name.startswith("backbone.") else 1.0

    def load(self, samples: np.ndarray, seed: list[int]) -> LabelledBatch:
        if self._by_box:
            keyframes = self._people.keyframe_of[samples]
            picks = [self._pick(keyframe, seed, samples[keyframes == keyframe]) for keyframe in np.unique(keyframes)]
        else:
            picks = [self._pick(keyframe, seed) for keyframe in samples]
        actions, labelled = (
            torch.from_numpy(np.concatenate([self._as_seen(matrix, pick) for pick in picks]))
            for matrix in (self._actions, self._labelled)
        )
        return LabelledBatch(self._people.read(picks), actions, labelled)

    def summed_loss(self, model: Callable[..., Any], batch: LabelledBatch, device: torch.device) -> torch.Tensor:
        logits = model(*batch.inputs.to(device))
        actions, labelled = (matrix.to(device, non_blocking=True) for matrix in (batch.actions, batch.labelled))
        return action_loss(logits, actions, labelled, self.card.multi_label)

    def validate(self, model: nn.Module, hardware: Hardware) -> float:
        """Frame-mAP on the true boxes, so that training does not depend on a detector."""
        truth = self._validation
        keyframe_of = truth.boxes.groupby(KEYFRAME).ngroup().to_numpy()
        mine = keyframe_of % dist.get_world_size() == dist.get_rank()
        people = People(truth.boxes[mine], self._entries, self.card.clip, self.card.action.scene)
        labelled = truth.labelled_matrix(truth.boxes.video)
        scores = np.zeros(labelled.shape)
        scores[mine] = action_scores(model, people, labelled[mine], self.card.multi_label, hardware)
        everyones = torch.from_numpy(scores).to(hardware.device)
        dist.all_reduce(everyones)
        return frame_map(truth, truth.boxes, everyones.cpu().numpy(), "ava-uncapped").map

    def save(self, model: nn.Module, folder: Path) -> None:
        self.card.save_with(model, folder)

    def _pick(self, keyframe: int, seed: list[int], rows: np.ndarray | None = None) -> Pick:
        """The view is drawn for the whole keyframe, so it is the same however its people are shared out."""
        rng = np.random.default_rng([*seed, keyframe])
        everyone = self._people.rows_of(keyframe)
        view = View.random(self.card.clip, len(everyone), rng)
        if rows is None:
            rows = rng.permutation(everyone)[: self.card.action.max_people]
        return Pick(rows, replace(view, expansions=view.expansions[np.searchsorted(everyone, rows)]))

    def _as_seen(self, matrix: np.ndarray, pick: Pick) -> np.ndarray:
        return matrix[pick.rows][:, self._mirrored] if pick.view.flip else matrix[pick.rows]


def action_loss(logits: torch.Tensor, actions: torch.Tensor, labelled: torch.Tensor, multi_label: bool) -> torch.Tensor:
    """Summed over people. The sigmoid loss is averaged over classes, the scale that the paper's rates assume."""
    if multi_label:
        losses = functional.binary_cross_entropy_with_logits(logits, actions.float(), reduction="none")
        return (losses * labelled).mean(1).sum()
    return functional.cross_entropy(logits.masked_fill(~labelled, -torch.inf), actions.int().argmax(1), reduction="sum")


def _with_actions(dataset: Dataset, split: str) -> Dataset:
    """The keyframes of a split on which someone's actions were labelled."""
    part = dataset.of_split(split)
    if not part.action_matrix().any():
        raise UserError(f"No action is labelled in the {split} videos. Import some, or change data.split_seed.")
    return part.at(part.boxes.loc[part.boxes.actions.notna(), KEYFRAME].drop_duplicates())
