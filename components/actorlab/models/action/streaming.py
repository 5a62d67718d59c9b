"""Scoring a video's people as its frames arrive.

Pixels are read once, and only the features within the model's temporal context are kept.
"""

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
from actorlab.models.action.model import ActionModel, ActionScorer
from actorlab.video.clips import Cropper, ViewSpec, crop_in_process
from actorlab.video.store import VideoReader


class KeyframeChunk(Protocol):
    """Consecutive keyframes of a video, with the people on them."""

    @property
    def seconds(self) -> np.ndarray:
        """The keyframes' times."""

    @property
    def people(self) -> pd.DataFrame:
        """Their boxes in order of time, with each keyframe's most confident first."""


def stream_probabilities[Chunk: KeyframeChunk](
    model: ActionModel, video: VideoReader, chunks: Iterable[Chunk]
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Yield each chunk with its (people, classes), as `model.probabilities` gives them for the whole video.

    A chunk's frames are read before the next chunk is requested.
    """
    action, window = model.card.action, _FeatureWindow(model)
    reaches = [action.bank.seconds / 2] * action.has_bank + [action.interaction.reach] * action.interaction.has_memory
    reach = max(reaches) + 1 if reaches else 0  # a neighbour may be half a second off
    waiting: list[Chunk] = []
    for chunk in chunks:
        window.add(chunk.people, video)
        waiting.append(chunk)
        ready = [one for one in waiting if one.seconds[-1] + reach <= chunk.seconds[-1]]
        # The head runs on the margins too, so it waits until they are at most half of its work.
        if ready and ready[-1].seconds[-1] - ready[0].seconds[0] >= 2 * reach:
            yield from zip(ready, window.probabilities(ready), strict=True)
            del waiting[: len(ready)]
            window.drop_until(ready[-1].seconds[-1] - reach)
    yield from zip(waiting, window.probabilities(waiting), strict=True)


def clip_frame_offsets(model: ActionModel) -> np.ndarray:
    """Return the times of all frames that a model reads, in seconds relative to the keyframe."""
    own = model.card.clip.times(0, model.card.input_spec.own_slow_frames)
    return np.union1d(own, clip_frame_offsets(model.first_stage)) if model.first_stage else own


@dataclass(frozen=True)
class _EncodedChunk:
    people: pd.DataFrame
    features: list[EncodedFeatures]  # for each view


class _FeatureWindow:
    """A sliding window of encoded chunks, and of the bank's features for them."""

    def __init__(self, model: ActionModel) -> None:
        self._model, self._views = model, model.card.clip.test_views()
        self._parts: list[_EncodedChunk] = []
        self._banked: list[tuple[pd.DataFrame, np.ndarray]] = []
        self._banked_second = -1.0

    @torch.no_grad()
    def add(self, people: pd.DataFrame, video: VideoReader) -> None:
        if people.empty:
            return
        self._parts.append(_EncodedChunk(people, [_encode(self._model, people, video, view) for view in self._views]))
        if first_stage := self._model.first_stage:
            chosen = select_bank_boxes(
                people[people.seconds.round(3) // 1 > self._banked_second], self._model.card.action.bank
            )
            if len(chosen):
                actors = _encode(first_stage, chosen, video, first_stage.card.clip.test_views()[0]).actors
                features = first_stage.network.pool_time_axis(actors.to(first_stage.hardware.device))
                self._banked.append((chosen, features.half().cpu().numpy()))
                self._banked_second = chosen.seconds.round(3).max() // 1

    def drop_until(self, seconds: float) -> None:
        self._parts = [part for part in self._parts if part.people.seconds.iloc[-1] > seconds]
        self._banked = [(people, rows) for people, rows in self._banked if people.seconds.iloc[-1] > seconds]

    def probabilities(self, chunks: Sequence[KeyframeChunk]) -> list[np.ndarray]:
        card = self._model.card
        if not self._parts:
            return [np.empty((0, len(card.classes))) for _ in chunks]
        people = pd.concat([part.people for part in self._parts], ignore_index=True)
        by_view = zip(*(part.features for part in self._parts), strict=True)
        reader = _InMemoryReader(
            KeyframeIndex(people), dict(zip(self._views, map(EncodedFeatures.concat, by_view), strict=True))
        )
        scorer = ActionScorer(
            card, self._model.network, replace(self._model.hardware, loaders=0), reader, self._bank(people)
        )
        probabilities = scorer.probabilities(np.ones((len(people), len(card.classes)), bool), self._views)
        return [probabilities[people.seconds.between(one.seconds[0], one.seconds[-1])] for one in chunks]

    def _bank(self, people: pd.DataFrame) -> FeatureBank | None:
        card = self._model.card
        if not card.action.has_bank:
            return None
        tables, features = zip(*self._banked or [(people[:0], np.empty((0, card.bank_width)))], strict=True)
        return FeatureBank(pd.concat(tables, ignore_index=True), card.action.bank, np.concatenate(features))


@dataclass
class _InMemoryReader:
    """An `InputReader` of features that are in memory."""

    keyframes: KeyframeIndex
    features: dict[ViewSpec, EncodedFeatures]

    def read(self, samples: Sequence[ClipSample], cropper: Cropper = crop_in_process) -> EncodedFeatures:
        actors, scenes = self.features[samples[0].view]
        clips = [int(sample.keyframe) for sample in samples] if scenes.numel() else []  # none, if the scene is not used
        return EncodedFeatures(actors[np.concatenate([sample.rows for sample in samples])], scenes[clips])


def _encode(model: ActionModel, people: pd.DataFrame, video: VideoReader, view: ViewSpec) -> EncodedFeatures:
    keyframes, parts = KeyframeIndex(people), []
    for numbers in keyframes.in_batches(np.arange(len(keyframes.counts))):
        samples = [keyframes.sample(number, view) for number in numbers]
        batch = ActionBatch(
            read_clips(keyframes, samples, model.card.input_spec, lambda _: video), ActorIndex.of(samples)
        )
        with model.hardware.autocast():
            parts.append(model.network.encode(batch.to(model.hardware.device)).cpu())
    return EncodedFeatures.concat(parts)
