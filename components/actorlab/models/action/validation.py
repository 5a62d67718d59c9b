"""Scoring an action model during its training: on true boxes, so that it does not depend on a detector."""

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from actorlab.core.errors import UserError
from actorlab.core.hardware import Hardware
from actorlab.data.dataset import Dataset
from actorlab.data.tables import KEYFRAME
from actorlab.evaluation.frame_map import frame_map
from actorlab.models.action.bank import Bank
from actorlab.models.action.batches import Keyframes, Reader
from actorlab.models.action.card import ModelCard
from actorlab.models.action.features import Looks
from actorlab.models.action.model import ActionNetwork
from actorlab.models.action.scoring import Scorer


class Validation:
    def __init__(
        self, dataset: Dataset, card: ModelCard, most: int, reader: Callable[[Keyframes, Looks], Reader]
    ) -> None:
        truth = dataset.of_split("val")
        if not truth.action_matrix().any():
            raise UserError("No action is labelled in the val videos. Import some, or change data.split_seed.")
        truth = truth.at(truth.boxes.loc[truth.boxes.actions.notna(), KEYFRAME].drop_duplicates())
        if card.action.interaction.remembers:  # it needs each keyframe's neighbours, so every video keeps its start
            place = truth.keyframes.groupby("video").cumcount()
            self._truth = truth.at(truth.keyframes.iloc[np.argsort(place, kind="stable")[:most]])
        else:
            self._truth = truth.at_most(most)
        self._card, looks = card, card.clip.test_looks()[:1]
        self._reader = reader(Keyframes(self._truth.boxes), lambda *keyframe: looks)

    def frame_map(self, network: ActionNetwork, hardware: Hardware, bank: Bank | None) -> float:
        """Every worker calls this, scores its share, and gets the same answer."""
        truth, share = self._truth, (dist.get_rank(), dist.get_world_size())
        scorer = Scorer(self._card, network, hardware, self._reader, bank, share)
        chances = scorer.chances(truth.labelled_matrix(truth.boxes), self._card.clip.test_looks()[:1])
        everyones = torch.from_numpy(chances).to(hardware.device)
        dist.all_reduce(everyones)
        return frame_map(truth, truth.boxes, everyones.cpu().numpy(), "ava-uncapped").map
