"""People on keyframes, as batches for the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from actorlab.core.paths import StoragePath
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.training.hardware import to_device
from actorlab.video.clips import FULL_FRAME, ClipSettings, CropParams, Cropper, CropRequest, ViewSpec, crop_in_process
from actorlab.video.store import VideoReader, entry_files, open_stored

PEOPLE_PER_BATCH = 8


class ClipSample(NamedTuple):
    """Some of the people on one keyframe, as rows of the table, and how to look at them."""

    keyframe: int
    rows: np.ndarray
    view: ViewSpec


class CropInputs(NamedTuple):
    clips: Tensor  # uint8 (crops, frames, size, size, 3): everyone's, and then each clip's scene if it is used


class FrameInputs(NamedTuple):
    clips: list[Tensor]  # uint8 (clips, frames, height, width, 3), for each run of clips of one shape
    rois: list[Tensor]  # for each run, rows of the clip's place in it and a box in pixels


class EncodedFeatures(NamedTuple):
    actors: Tensor  # (people, times, width)
    scenes: Tensor  # (clips, times or places, width); the middle side is 0 if the scene is not used

    @classmethod
    def joined(cls, parts: Iterable[EncodedFeatures]) -> EncodedFeatures:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class ActorIndex(NamedTuple):
    """Whose clip each person is in, and which of its people they are."""

    clips: Tensor
    seats: Tensor
    counts: Tensor  # of each clip's people
    most: int
    person_seeds: Tensor | None = None  # of dropout, in training
    clip_seeds: Tensor | None = None

    @classmethod
    def of(cls, picks: Sequence[ClipSample]) -> ActorIndex:
        counts = torch.tensor([len(pick.rows) for pick in picks])
        seats = torch.cat([torch.arange(len(pick.rows)) for pick in picks])
        return cls(torch.repeat_interleave(counts), seats, counts, int(counts.max()))

    def spread(self, people: Tensor, seats: int = 0) -> Tensor:
        """From (people, width) to (clips, at least `seats`, width), with zeros in the empty seats."""
        table = people.new_zeros(len(self.counts), max(self.most, seats), people.shape[1])
        return table.index_put((self.clips, self.seats), people)


class ActionBatch(NamedTuple):
    inputs: CropInputs | FrameInputs | EncodedFeatures
    seating: ActorIndex
    bank: Tensor | None = None  # (clips, rows, width)
    memory: Tensor | None = None  # (clips, seconds, people, width)

    def to(self, device: torch.device) -> ActionBatch:
        return to_device(self, device)


class KeyframeIndex:
    """A table of boxes, grouped by keyframe. Keyframes are numbered by video and then by time."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.keyframe_of = table.groupby(KEYFRAME).ngroup().to_numpy()
        self.counts = np.bincount(self.keyframe_of)
        self._by_keyframe = np.argsort(self.keyframe_of, kind="stable")
        self.starts = np.cumsum(self.counts) - self.counts
        firsts = table.iloc[self._by_keyframe[self.starts]]
        self.video_of, self.videos = pd.factorize(firsts.video)
        self.seconds, self.boxes = firsts.seconds.to_numpy(), table[BOX].to_numpy(float)

    def rows_of(self, keyframe: int) -> np.ndarray:
        return self._by_keyframe[self.starts[keyframe] : self.starts[keyframe] + self.counts[keyframe]]

    def of_video(self, video: int) -> np.ndarray:
        return np.arange(*np.searchsorted(self.video_of, [video, video + 1]))

    def in_batches(self, keyframes: np.ndarray) -> list[np.ndarray]:
        batch_of = (np.cumsum(self.counts[keyframes]) - self.counts[keyframes]) // PEOPLE_PER_BATCH
        return np.split(keyframes, np.flatnonzero(np.diff(batch_of)) + 1) if len(keyframes) else []


class InputReader(Protocol):
    keyframes: KeyframeIndex

    def read(
        self, picks: Sequence[ClipSample], cropper: Cropper = crop_in_process
    ) -> CropInputs | FrameInputs | EncodedFeatures:
        """The people come out in the order of the picks' rows."""


class InputSpec(NamedTuple):
    """What a model is shown of a clip."""

    clip: ClipSettings
    whole_frames: bool
    scene: bool
    own_slow_frames: int  # SlowFast's alpha if its slow path has frames of its own, and otherwise 0


class PixelReader:
    """Each clip is decoded once, for everyone in it. Clips that come `in_order` of time share their frames too."""

    def __init__(
        self, keyframes: KeyframeIndex, entries: Mapping[str, StoragePath], sight: InputSpec, in_order: bool = True
    ) -> None:
        self.keyframes, self.input_spec, self._in_order = keyframes, sight, in_order
        self.entries = [entries[name] for name in keyframes.videos]

    def read(self, picks: Sequence[ClipSample], cropper: Cropper = crop_in_process) -> CropInputs | FrameInputs:
        return read_clips(self.keyframes, picks, self.input_spec, self._open, cropper)

    def files_of(self, video: int) -> Sequence[StoragePath]:
        return entry_files(self.entries[video])

    def _open(self, video: int) -> VideoReader:
        return open_stored(self.entries[video], self._in_order)


def read_clips(
    keyframes: KeyframeIndex,
    picks: Sequence[ClipSample],
    sight: InputSpec,
    open_video: Callable[[int], VideoReader],
    cropper: Cropper = crop_in_process,
) -> CropInputs | FrameInputs:
    clips = [
        _Clip(
            crop_params_for(keyframes, pick, sight.clip),
            open_video(keyframes.video_of[pick.keyframe]),
            sight.clip.times(keyframes.seconds[pick.keyframe], sight.own_slow_frames),
        )
        for pick in picks
    ]
    batch, cuts = _whole_frames(clips) if sight.whole_frames else _crops(clips, sight.scene)
    cropper(cuts)
    return batch


def crop_params_for(keyframes: KeyframeIndex, pick: ClipSample, settings: ClipSettings) -> CropParams:
    """It is drawn for the whole keyframe, so it is the same however its people are shared out."""
    everyone = keyframes.rows_of(pick.keyframe)
    view = CropParams.for_view(settings, pick.view, keyframes.boxes[everyone])
    return replace(view, people=view.people[np.searchsorted(everyone, pick.rows)])


class _Clip(NamedTuple):
    view: CropParams
    video: VideoReader
    times: np.ndarray


def _crops(clips: list[_Clip], scene: bool) -> tuple[CropInputs, list[CropRequest]]:
    """An empty batch, and the cuts that fill it."""
    counts, size = [len(clip.view.people) for clip in clips], clips[0].view.view.size
    batch = np.empty((sum(counts) + scene * len(clips), len(clips[0].times), size, size, 3), np.uint8)
    *people, scenes = np.split(batch, np.cumsum(counts))
    cuts = [
        view.crop_request([*people[n], *scenes[n : n + 1]], video, times)
        for n, (view, video, times) in enumerate(clips)
    ]
    return CropInputs(torch.from_numpy(batch)), cuts


def _whole_frames(clips: list[_Clip]) -> tuple[FrameInputs, list[CropRequest]]:
    frames, cuts = FrameInputs([], []), []
    for (width, height), of_one_size in groupby(clips, lambda clip: clip.view.frame_size(clip.video)):
        run, rois = list(of_one_size), []
        pixels = np.empty((len(run), len(run[0].times), height, width, 3), np.uint8)
        for place, (view, video, times) in enumerate(run):
            cuts.append(CropRequest([pixels[place]], video, times, FULL_FRAME[None], view.view.flip))
            rois.append(np.insert(view.people_in_frame(video), 0, place, axis=1))
        frames.clips.append(torch.from_numpy(pixels))
        frames.rois.append(torch.from_numpy(np.concatenate(rois)).float())
    return frames, cuts
