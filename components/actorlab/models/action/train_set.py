"""The boxes and labels that an action model trains on, and how often each is drawn."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, PositiveFloat

from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath
from actorlab.core.section import fingerprint
from actorlab.data.dataset import Dataset, PreparedDataset
from actorlab.data.geometry import ioa, iou
from actorlab.data.tables import BOX, KEYFRAME, multi_hot
from actorlab.evaluation.matching import Boxes, join_indices, max_overlap
from actorlab.models.action.batches import KeyframeIndex
from actorlab.training.sampling import SamplePool
from actorlab.training.settings import TrainSettings

MATCH_IOU = 0.5  # the IoU at which a proposal takes a true box's actions
BALANCE_PENALTY = 200  # the cost of missing the wanted ratio, relative to that of moving the weights
MIN_STEPS = 100  # the fewest that `train.epochs` gives

_Rows = tuple[pd.DataFrame, np.ndarray, np.ndarray]  # people, actions and labelled, as in ActionTrainSet

log = logging.getLogger(__name__)


class ActionTrainSettings(TrainSettings):
    """The `train` settings: those of the loop, and those that choose an action model's samples."""

    added_later = ("epochs", "clips_per_class")

    epochs: float | None = Field(
        None,
        gt=0,
        description=f"Train for this many passes over the samples, but for at least {MIN_STEPS} steps and at most "
        "`train.steps`. `warmup_steps` and `drop_at` shrink in proportion. `null` trains for `train.steps`.",
    )
    batch_of: Literal["boxes", "clips"] = Field(
        "boxes", description="Whether `train.batch` counts person boxes or clips."
    )
    clips_per_class: int | None = Field(
        None,
        ge=1,
        description="Train on only this many videos of each class, drawn by `seed`. `null` trains on all of them.",
    )
    every: int = Field(1, ge=1, description="Train on one keyframe in this many.")
    detected: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Also train on proposals that score at least this. `null` trains on the true boxes alone.",
    )
    balance: float | None = Field(
        None,
        ge=1,
        description="Reweight sampling so that the commonest action is drawn about this many times as often as the "
        "rarest, at most. `null` does not reweight.",
    )
    extra_data: dict[str, PositiveFloat] = Field(
        {},
        description="Other datasets under `data/`, each with the number of its samples to draw for one sample of the "
        "main dataset.",
    )
    final: bool = Field(False, description="Train on the validation videos too, and keep the last weights.")
    views: int = Field(
        2,
        ge=0,
        description="With a frozen backbone: the number of augmented views of each clip that are cached. 0 trains on "
        "the view that is used at test time.",
    )
    compile: bool | None = Field(
        None,
        description="Whether to run `torch.compile` on a 3D ResNet. `null` compiles on a GPU, for 2,000 steps or more.",
    )

    @property
    def splits(self) -> tuple[str, ...]:
        """The splits to train on."""
        return ("train", "val") if self.final else ("train",)

    def with_schedule_for(self, samples: int) -> Self:
        """Return the settings for the training loop, in which `epochs` over so many samples has become steps."""
        if self.epochs is None:
            return self
        wanted = math.ceil(Fraction(str(self.epochs)) * samples / self.batch)  # as floats, 1.1 * 100 is above 110
        steps = min(max(wanted, MIN_STEPS), self.steps)
        schedule = {
            "epochs": None,
            "steps": steps,
            "warmup_steps": self.warmup_steps * steps // self.steps,
            "drop_at": tuple(max(1, drop * steps // self.steps) for drop in self.drop_at),
        }
        return self.model_copy(update=schedule)


@dataclass(frozen=True)
class ActionTrainSet:
    """The training boxes with their labels: true and detected, from the main dataset and from extra ones.

    Beside its keyframe and box, each row of `people` has a `source`, which is 0 for the main dataset, and a `person`,
    which a detection shares with the true box that it matches.
    """

    people: pd.DataFrame
    actions: np.ndarray  # bool (people, the main dataset's classes)
    labelled: np.ndarray  # bool, of that shape: where `actions` is known
    entries: dict[str, StoragePath]

    @classmethod
    def collect(
        cls,
        main: PreparedDataset,
        settings: ActionTrainSettings,
        extras: Mapping[str, PreparedDataset],
        proposals: pd.DataFrame | None,
        seed: int = 0,
        zero_shot_classes: Collection[str] = (),
    ) -> ActionTrainSet:
        """Gather the training boxes. An extra dataset's class counts if the main dataset has one of that name.

        Every class needs labels, except the `zero_shot_classes`.
        """
        classes, entries = main.dataset.classes, dict(main.entries)
        own = training_clips(main.dataset, settings, seed).subsample(settings.every)
        if settings.clips_per_class is not None:
            log.info(
                "Training on %d of %d clips, because train.clips_per_class is %d.",
                len(own.videos),
                main.dataset.videos.split.isin(settings.splits).sum(),
                settings.clips_per_class,
            )
        parts = [_labelled_people(own, classes, "The training videos have no labelled action.")]
        if settings.detected is not None:
            assert proposals is not None
            parts.append(_detected_people(own, proposals[proposals.score >= settings.detected]))
        for source, name in enumerate(settings.extra_data, 1):
            main.require_disjoint(extras[name], name)
            error_message = (
                f"The dataset {name} has no action of the main dataset's. Import it with --rename to match their names."
            )
            people, actions, labelled = _labelled_people(extras[name].dataset.of_split("train"), classes, error_message)
            usable = labelled.any(axis=1) if main.dataset.manifest.multi_label else actions.sum(axis=1) == 1
            people = people.assign(video=extra_video_name(name, "") + people.video, source=source)
            parts.append((people[usable], actions[usable], labelled[usable]))
            entries |= {extra_video_name(name, video): entry for video, entry in extras[name].entries.items()}
        all_people, all_actions, all_labelled = zip(*parts, strict=True)
        labelled = np.concatenate(all_labelled)
        known = {*zero_shot_classes, *np.array(classes)[labelled.any(axis=0)]}
        if untrained := [name for name in classes if name not in known]:
            raise UserError(
                f"No training video is labelled for {untrained}, so the model's scores for them would be random. "
                "Label them in a training video, or remove them with `actorlab classes data --remove NAME`."
            )
        return cls(pd.concat(all_people, ignore_index=True), np.concatenate(all_actions), labelled, entries)

    def sample_pool(
        self,
        keyframes: KeyframeIndex,
        settings: ActionTrainSettings,
        max_people: int,
        persons: np.ndarray | None = None,
    ) -> SamplePool:
        """Return the pool to draw from, in which a sample is one box or one keyframe with its people.

        If `persons` gives each row's person, a keyframe counts all boxes of one person as one.
        """
        sources, counts = self.people.source.to_numpy(), self.actions
        loss_terms = np.ones(len(sources), int)
        if settings.batch_of == "clips":
            order, distinct = np.argsort(keyframes.keyframe_of, kind="stable"), keyframes.counts
            if persons is not None:
                distinct = pd.Series(persons).groupby(keyframes.keyframe_of).nunique().to_numpy()
            loss_terms, sources = np.minimum(distinct, max_people), sources[order[keyframes.starts]]
            counts = np.add.reduceat(counts[order], keyframes.starts, dtype=np.float32)
            counts *= (loss_terms / keyframes.counts)[:, None]
        if not settings.extra_data and not settings.balance:
            return SamplePool(loss_terms)
        weights = (np.array([1, *settings.extra_data.values()]) / np.bincount(sources))[sources]
        if settings.balance:
            before, weights = imbalance(counts, weights), balance_weights(counts, weights, settings.balance)
            log.info(
                "The commonest action is now drawn %.1f times as often as the rarest. Before balancing, it was %.1f.",
                imbalance(counts, weights),
                before,
            )
        return SamplePool(loss_terms, weights)


def training_clips(dataset: Dataset, settings: ActionTrainSettings, seed: int) -> Dataset:
    """Select the main dataset's videos that a model trains on: those of its splits, or a draw from them."""
    available = dataset.of_videos(dataset.videos.video[dataset.videos.split.isin(settings.splits)])
    if settings.clips_per_class is None:
        return available
    return available.of_videos(draw_clips(available, settings.clips_per_class, seed))


def draw_clips(dataset: Dataset, per_class: int, seed: int) -> list[str]:
    """Draw `per_class` videos of each class, or all that it has. A video counts for every class that occurs in it.

    Round n gives one more video to each class that has fewer than n, so a smaller draw is the start of a larger one.
    Rare classes go first, because their videos often bring the common classes with them.
    """
    classes = sorted(dataset.classes)
    by_video = pd.DataFrame(multi_hot(dataset.boxes.actions, classes)).groupby(dataset.boxes.video.to_numpy()).any()
    videos = sorted(by_video.index, key=lambda video: fingerprint(seed, video))
    has_class = by_video.loc[videos].to_numpy(bool)  # (videos, classes)
    totals = has_class.sum(axis=0)
    drawn, counts = np.zeros(len(videos), bool), np.zeros(len(classes), int)
    for wanted in range(1, min(per_class, len(videos)) + 1):
        for column in np.argsort(totals, kind="stable"):
            if counts[column] < min(wanted, totals[column]):
                row = np.argmax(has_class[:, column] & ~drawn)
                drawn[row] = True
                counts += has_class[row]
    return [videos[row] for row in np.flatnonzero(drawn)]


def extra_video_name(dataset: str, video: str) -> str:
    """Name a video of an extra dataset. The name is not a relative path, so no video of the main dataset has it."""
    return f"/{dataset}/{video}"


def _labelled_people(dataset: Dataset, classes: list[str], error_message: str) -> _Rows:
    """Return the true boxes whose actions are labelled."""
    dataset = replace(dataset, boxes=dataset.boxes[dataset.boxes.actions.notna()])
    actions = multi_hot(dataset.boxes.actions, classes)
    if not actions.any():
        raise UserError(error_message)
    return (
        dataset.boxes[[*KEYFRAME, *BOX]].assign(source=0, person=dataset.boxes.index),
        actions,
        dataset.labelled_matrix(dataset.boxes, classes),
    )


def _detected_people(truth: Dataset, proposals: pd.DataFrame) -> _Rows:
    """Label each proposal with the actions of the true box that it matches best, or with no action.

    A proposal is left out if its actions are unknown, or if it matches nobody and lies in an ignored region.
    """
    proposals = truth.keyframes.merge(proposals, on=KEYFRAME)
    found, people, ignored = (
        Boxes.from_table(truth.keyframes, table) for table in (proposals, truth.boxes, truth.ignored)
    )
    i, j, _ = join_indices(found.frames, people.frames)
    overlaps = iou(found.corners[i], people.corners[j].clip(0, 1))
    best = np.flatnonzero((overlaps >= MATCH_IOU) & (overlaps == pd.Series(overlaps).groupby(i).transform("max")))
    actions, labelled = np.zeros((len(found), len(truth.classes)), bool), truth.labelled_matrix(proposals)
    usable = (max_overlap(found, ignored, ioa) <= 0.5) & labelled.any(axis=1)
    actions[i[best]], usable[i[best]] = truth.action_matrix()[j[best]], truth.boxes.actions.notna().to_numpy()[j[best]]
    person = len(people) + np.arange(len(found))
    person[i[best]] = truth.boxes.index[j[best]]
    return proposals[[*KEYFRAME, *BOX]].assign(source=0, person=person)[usable], actions[usable], labelled[usable]


def balance_weights(counts: np.ndarray, weights: np.ndarray, ratio: float) -> np.ndarray:
    """Return sample weights that bring the imbalance to about `ratio`, and stay close to `weights` by KL divergence.

    `counts` is (samples, classes). Each class gets a log-weight, which applies to the samples that it is in. That of a
    rare class which always comes with a common one could grow without limit, so no two samples are moved further apart
    than the classes began.
    """
    if (before := imbalance(counts, weights)) <= ratio:
        return weights
    table, bound = torch.tensor(counts[:, counts.any(axis=0)], dtype=torch.float32), math.log(before) / 2
    first = torch.tensor(weights / weights.sum(), dtype=torch.float32).log()
    class_weights = torch.zeros(table.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([class_weights], max_iter=100, line_search_fn="strong_wolfe")

    def log_weights() -> torch.Tensor:
        return (first + bound * (table @ class_weights / bound).tanh()).log_softmax(0)

    def cost() -> torch.Tensor:
        optimizer.zero_grad()
        now = log_weights()
        drawn = (now.exp() @ table).log()
        excess = (drawn[:, None] - drawn - math.log(ratio)).relu()
        total = (now.exp() * (now - first)).sum() + BALANCE_PENALTY * excess.square().sum()
        total.backward()
        return total

    optimizer.step(cost)
    return log_weights().detach().double().exp().numpy()


def imbalance(counts: np.ndarray, weights: np.ndarray) -> float:
    """Return how many times as often the commonest class is drawn as the rarest one that occurs at all."""
    drawn = weights @ counts
    return float(drawn.max() / drawn[drawn > 0].min())
