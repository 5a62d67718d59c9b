"""Scoring an action model against labels: on a split's proposals, and on true boxes during training."""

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
from actorlab.models.action.backbones.build import installed_source
from actorlab.models.action.batches import InputReader, KeyframeIndex
from actorlab.models.action.card import ModelCard
from actorlab.models.action.feature_bank import FeatureBank
from actorlab.models.action.feature_cache import ViewsOfKeyframe
from actorlab.models.action.model import ActionModel, ActionScorer, model_hash
from actorlab.models.action.network import ActionNetwork
from actorlab.models.action.rescoring import Rescorer, RuleEffect
from actorlab.training.hardware import Hardware
from actorlab.video.store import open_stored


@dataclass(frozen=True)
class ActionEvaluator:
    """Runs a model on the people proposed on one split, and matches its scores against the labels."""

    truth: Dataset
    scored: list[str]  # the truth's classes that count
    protocol: FrameProtocol
    classes: Sequence[str]  # the model's, which may be more
    people: pd.DataFrame  # the proposed boxes, with their scores
    entries: Mapping[str, StoragePath]  # each video's entry in the clip store

    def __post_init__(self) -> None:
        if unknown := [name for name in self.scored if name not in self.classes]:
            raise UserError(f"The model does not know the classes {unknown}. Leave them out with evaluate.classes.")
        if not self.truth.of_classes(self.scored).action_matrix().any():
            raise UserError("No action that the model knows is labelled on these keyframes, so nothing can be scored.")

    def probabilities(
        self, model: ActionModel, features: StoragePath | None = None, executor: Executor = map
    ) -> np.ndarray:
        """Run a model, and return (people, the model's classes). `features` is the folder of the feature cache."""
        return model.probabilities(self.people, self.entries, self._labelled, features, executor)

    def cached_probabilities(
        self, model: Path, cache_dir: StoragePath, features: StoragePath, executor: Executor
    ) -> np.ndarray:
        """Return `probabilities` for a model folder, cached until the model, the people or their videos change."""
        by_entry = self.people.assign(video=self.people.video.map(lambda video: self.entries[video].name))
        row_hashes = pd.util.hash_pandas_object(
            by_entry.join(pd.DataFrame(self._labelled, by_entry.index)), index=False
        )
        card = ModelCard.load(model)
        runtime = installed_source(card.action.backbone, card.blueprint.code), card.full_precision
        path = cache_dir / f"{fingerprint(model_hash(model), runtime, row_hashes.tolist())}.npy"
        if not path.exists():
            probabilities = self.probabilities(ActionModel.load(model), features, executor)
            with staged_write(path) as draft:
                np.save(draft, probabilities)
        with cached_copy(path) as local:
            return np.load(local)

    def predictions(
        self, probabilities: np.ndarray, rescorer: Rescorer | None = None
    ) -> tuple[Predictions, list[RuleEffect]]:
        """Multiply probabilities by the boxes' scores, and return them as predictions with each rule's effect.

        The rescorer's rules are applied first, and any strength that they lack is fitted here.
        """
        columns, box_scores = [self.classes.index(name) for name in self.scored], self.people.score.to_numpy(float)

        def scored(probabilities: np.ndarray) -> Predictions:
            return Predictions(
                self.truth.of_classes(self.scored),
                self.people,
                probabilities[:, columns] * box_scores[:, None],
                self.protocol,
            )

        if not rescorer or not rescorer.settings.rules:
            return scored(probabilities), []
        evidence = rescorer.evidence(self.people, lambda video: open_stored(self.entries[video]))
        effects = rescorer.fit(probabilities, evidence, lambda changed: scored(changed).metrics.map)
        return scored(rescorer.apply(probabilities, evidence)), effects

    @cached_property
    def _labelled(self) -> np.ndarray:
        unknown_to_truth = ~np.isin(self.classes, self.truth.classes)  # they still take their share of a softmax
        return self.truth.labelled_matrix(self.people, self.classes) | unknown_to_truth


class Validator:
    """Scores a network during training. It uses true boxes, so that the score does not depend on a detector."""

    def __init__(
        self,
        dataset: Dataset,
        card: ModelCard,
        max_keyframes: int,
        reader: Callable[[KeyframeIndex, ViewsOfKeyframe], InputReader],
    ) -> None:
        truth = dataset.of_split("val")
        if not truth.action_matrix().any():
            raise UserError("No action is labelled in the val videos. Import some, or change data.split_seed.")
        truth = truth.at_keyframes(truth.boxes.loc[truth.boxes.actions.notna(), KEYFRAME].drop_duplicates())
        if card.action.interaction.has_memory:  # it needs each keyframe's neighbours, so every video keeps its start
            position = truth.keyframes.groupby("video").cumcount()
            self._truth = truth.at_keyframes(truth.keyframes.iloc[np.argsort(position, kind="stable")[:max_keyframes]])
        else:
            self._truth = truth.sample_keyframes(max_keyframes)
        self._card, views = card, card.clip.test_views()[:1]
        self._reader = reader(KeyframeIndex(self._truth.boxes), lambda *keyframe: views)

    def frame_map(self, network: ActionNetwork, hardware: Hardware, bank: FeatureBank | None) -> float:
        """Return the validation frame-mAP. Every worker calls this, scores its shard, and gets the same result."""
        truth, shard = self._truth, (dist.get_rank(), dist.get_world_size())
        scorer = ActionScorer(self._card, network, hardware, self._reader, bank, shard)
        probabilities = scorer.probabilities(truth.labelled_matrix(truth.boxes), self._card.clip.test_views()[:1])
        total = torch.from_numpy(probabilities).to(hardware.device)
        dist.all_reduce(total)
        return frame_map(truth, truth.boxes, total.cpu().numpy(), "ava-uncapped").map
