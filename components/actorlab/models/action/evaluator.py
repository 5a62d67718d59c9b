"""Putting the people proposed on one split to a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist

from actorlab.core.errors import UserError
from actorlab.core.executor import Executor
from actorlab.core.paths import StoragePath, cached_copy, staged_write
from actorlab.core.section import fingerprint
from actorlab.data.dataset import Dataset
from actorlab.data.tables import KEYFRAME
from actorlab.evaluation.predictions import Predictions, frame_map
from actorlab.evaluation.protocols import FrameProtocol
from actorlab.models.action.backbones.custom import installed_source
from actorlab.models.action.batches import InputReader, KeyframeIndex
from actorlab.models.action.card import ModelCard
from actorlab.models.action.feature_bank import FeatureBank
from actorlab.models.action.feature_cache import Looks
from actorlab.models.action.model import ActionModel, Scorer, model_hash
from actorlab.models.action.network import ActionNetwork
from actorlab.models.action.rescoring import Rescorer, RuleEffect
from actorlab.training.hardware import Hardware
from actorlab.video.store import open_stored


@dataclass(frozen=True)
class ActionEvaluator:
    truth: Dataset
    scored: list[str]  # the truth's classes that count
    protocol: FrameProtocol
    classes: Sequence[str]  # the model's, which may be more
    people: pd.DataFrame
    entries: Mapping[str, StoragePath]

    def __post_init__(self) -> None:
        if unknown := [name for name in self.scored if name not in self.classes]:
            raise UserError(f"The model does not know {unknown}. Leave them out with evaluate.classes.")
        if not self.truth.of_classes(self.scored).action_matrix().any():
            raise UserError("No action that the model knows is labelled on these keyframes, so nothing can be scored.")

    def probabilities(
        self, model: ActionModel, features: StoragePath | None = None, spread: Executor = map
    ) -> np.ndarray:
        return model.probabilities(self.people, self.entries, self._labelled, features, spread)

    def cached_probabilities(
        self, model: Path, kept: StoragePath, features: StoragePath, spread: Executor
    ) -> np.ndarray:
        """They stay in the folder `kept`, so a model runs again only when the people or their videos change."""
        placed = self.people.assign(video=self.people.video.map(lambda video: self.entries[video].name))
        asked = pd.util.hash_pandas_object(placed.join(pd.DataFrame(self._labelled, placed.index)), index=False)
        card = ModelCard.load(model)
        surroundings = installed_source(card.action.backbone, card.blueprint.code), card.full_precision
        place = kept / f"{fingerprint(model_hash(model), surroundings, asked.tolist())}.npy"
        if not place.exists():
            chances = self.probabilities(ActionModel.load(model), features, spread)
            with staged_write(place) as draft:
                np.save(draft, chances)
        with cached_copy(place) as path:
            return np.load(path)

    def predictions(
        self, chances: np.ndarray, rescorer: Rescorer | None = None
    ) -> tuple[Predictions, list[RuleEffect]]:
        """After the rescorer's rules, with what each did. Any strength that it lacks is fitted first."""
        columns, box_scores = [self.classes.index(name) for name in self.scored], self.people.score.to_numpy(float)

        def scored(chances: np.ndarray) -> Predictions:
            return Predictions(
                self.truth.of_classes(self.scored),
                self.people,
                chances[:, columns] * box_scores[:, None],
                self.protocol,
            )

        if not rescorer or not rescorer.settings.rules:
            return scored(chances), []
        evidence = rescorer.evidence(self.people, lambda video: open_stored(self.entries[video]))
        effects = rescorer.fit(chances, evidence, lambda changed: scored(changed).metrics.map)
        return scored(rescorer.apply(chances, evidence)), effects

    @cached_property
    def _labelled(self) -> np.ndarray:
        foreign = ~np.isin(self.classes, self.truth.classes)  # they still take their share of a softmax
        return self.truth.labelled_matrix(self.people, self.classes) | foreign


# JOINED: Scoring an action model during its training: on true boxes, so that it does not depend on a detector.


class Validation:
    def __init__(
        self, dataset: Dataset, card: ModelCard, most: int, reader: Callable[[KeyframeIndex, Looks], InputReader]
    ) -> None:
        truth = dataset.of_split("val")
        if not truth.action_matrix().any():
            raise UserError("No action is labelled in the val videos. Import some, or change data.split_seed.")
        truth = truth.at_keyframes(truth.boxes.loc[truth.boxes.actions.notna(), KEYFRAME].drop_duplicates())
        if card.action.interaction.has_memory:  # it needs each keyframe's neighbours, so every video keeps its start
            place = truth.keyframes.groupby("video").cumcount()
            self._truth = truth.at_keyframes(truth.keyframes.iloc[np.argsort(place, kind="stable")[:most]])
        else:
            self._truth = truth.sample_keyframes(most)
        self._card, looks = card, card.clip.test_views()[:1]
        self._reader = reader(KeyframeIndex(self._truth.boxes), lambda *keyframe: looks)

    def frame_map(self, network: ActionNetwork, hardware: Hardware, bank: FeatureBank | None) -> float:
        """Every worker calls this, scores its share, and gets the same answer."""
        truth, share = self._truth, (dist.get_rank(), dist.get_world_size())
        scorer = Scorer(self._card, network, hardware, self._reader, bank, share)
        chances = scorer.probabilities(truth.labelled_matrix(truth.boxes), self._card.clip.test_views()[:1])
        everyones = torch.from_numpy(chances).to(hardware.device)
        dist.all_reduce(everyones)
        return frame_map(truth, truth.boxes, everyones.cpu().numpy(), "ava-uncapped").map
