"""Scoring a video's people as they come. Pixels are needed once; only the features within a model's reach are kept."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
import torch

from actorlab.models.action.batches import (
    ActionBatch,
    ActorIndex,
    ClipSample,
    EncodedFeatures,
    KeyframeIndex,
    read_clips,
)
from actorlab.models.action.feature_bank import FeatureBank, select_bank_boxes
from actorlab.models.action.model import ActionModel, Scorer
from actorlab.video.clips import Cropper, ViewSpec, crop_in_process
from actorlab.video.store import VideoReader


class Stretch(Protocol):
    """Some keyframes in a row."""

    @property
    def seconds(self) -> np.ndarray: ...

    @property
    def people(self) -> pd.DataFrame:
        """In order of time, with each keyframe's most confident first."""


def clip_frame_offsets(model: ActionModel) -> np.ndarray:
    """Of every frame that it reads around a keyframe at 0."""
    own = model.card.clip.times(0, model.card.input_spec.own_slow_frames)
    return np.union1d(own, clip_frame_offsets(model.first_stage)) if model.first_stage else own


def stream_probabilities[AnyStretch: Stretch](
    model: ActionModel, video: VideoReader, stretches: Iterable[AnyStretch]
) -> Iterator[tuple[AnyStretch, np.ndarray]]:
    """What `model.chances` gives for the whole video. A stretch's frames are read before the next is asked for."""
    action, window = model.card.action, _Window(model)
    reaches = [action.bank.seconds / 2] * action.has_bank + [action.interaction.reach] * action.interaction.has_memory
    reach = max(reaches) + 1 if reaches else 0  # a neighbour may be half a second off
    waiting: list[AnyStretch] = []
    for stretch in stretches:
        window.add(stretch.people, video)
        waiting.append(stretch)
        ready = [one for one in waiting if one.seconds[-1] + reach <= stretch.seconds[-1]]
        # The head runs on the margins too, so it waits until they are at most half of its work.
        if ready and ready[-1].seconds[-1] - ready[0].seconds[0] >= 2 * reach:
            yield from zip(ready, window.probabilities(ready), strict=True)
            del waiting[: len(ready)]
            window.forget_until(ready[-1].seconds[-1] - reach)
    yield from zip(waiting, window.probabilities(waiting), strict=True)


@dataclass(frozen=True)
class _Encoded:
    people: pd.DataFrame
    features: list[EncodedFeatures]  # for each look


class _Window:
    def __init__(self, model: ActionModel) -> None:
        self._model, self._looks = model, model.card.clip.test_views()
        self._parts: list[_Encoded] = []
        self._banked: list[tuple[pd.DataFrame, np.ndarray]] = []
        self._banked_second = -1.0

    @torch.no_grad()
    def add(self, people: pd.DataFrame, video: VideoReader) -> None:
        if people.empty:
            return
        self._parts.append(_Encoded(people, [_encode(self._model, people, video, look) for look in self._looks]))
        if first_stage := self._model.first_stage:
            chosen = select_bank_boxes(
                people[people.seconds.round(3) // 1 > self._banked_second], self._model.card.action.bank
            )
            if len(chosen):
                actors = _encode(first_stage, chosen, video, first_stage.card.clip.test_views()[0]).actors
                features = first_stage.network.pool_time_axis(actors.to(first_stage.hardware.device))
                self._banked.append((chosen, features.half().cpu().numpy()))
                self._banked_second = chosen.seconds.round(3).max() // 1

    def forget_until(self, seconds: float) -> None:
        self._parts = [part for part in self._parts if part.people.seconds.iloc[-1] > seconds]
        self._banked = [(people, rows) for people, rows in self._banked if people.seconds.iloc[-1] > seconds]

    def probabilities(self, stretches: Sequence[Stretch]) -> list[np.ndarray]:
        card = self._model.card
        if not self._parts:
            return [np.empty((0, len(card.classes))) for _ in stretches]
        people = pd.concat([part.people for part in self._parts], ignore_index=True)
        by_look = zip(*(part.features for part in self._parts), strict=True)
        reader = _HeldFeatures(
            KeyframeIndex(people), dict(zip(self._looks, map(EncodedFeatures.joined, by_look), strict=True))
        )
        scorer = Scorer(card, self._model.network, replace(self._model.hardware, loaders=0), reader, self._bank(people))
        chances = scorer.probabilities(np.ones((len(people), len(card.classes)), bool), self._looks)
        return [chances[people.seconds.between(one.seconds[0], one.seconds[-1])] for one in stretches]

    def _bank(self, people: pd.DataFrame) -> FeatureBank | None:
        card = self._model.card
        if not card.action.has_bank:
            return None
        tables, features = zip(*self._banked or [(people[:0], np.empty((0, card.bank_width)))], strict=True)
        return FeatureBank(pd.concat(tables, ignore_index=True), card.action.bank, np.concatenate(features))


@dataclass
class _HeldFeatures:
    keyframes: KeyframeIndex
    features: dict[ViewSpec, EncodedFeatures]

    def read(self, picks: Sequence[ClipSample], cropper: Cropper = crop_in_process) -> EncodedFeatures:
        actors, scenes = self.features[picks[0].view]
        clips = [int(pick.keyframe) for pick in picks] if scenes.numel() else []  # none, if the scene is not used
        return EncodedFeatures(actors[np.concatenate([pick.rows for pick in picks])], scenes[clips])


def _encode(model: ActionModel, people: pd.DataFrame, video: VideoReader, look: ViewSpec) -> EncodedFeatures:
    keyframes, parts = KeyframeIndex(people), []
    for numbers in keyframes.in_batches(np.arange(len(keyframes.counts))):
        picks = [ClipSample(number, keyframes.rows_of(number), look) for number in numbers]
        batch = ActionBatch(read_clips(keyframes, picks, model.card.input_spec, lambda _: video), ActorIndex.of(picks))
        with model.hardware.autocast():
            parts.append(EncodedFeatures(*(one.cpu() for one in model.network.encode(batch.to(model.hardware.device)))))
    return EncodedFeatures.joined(parts)
