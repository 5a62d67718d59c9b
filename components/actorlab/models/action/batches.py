"""The batches that an action network takes, and how they are read for the people on keyframes."""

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


class ActionBatch(NamedTuple):
    """The input of an action network: some clips, the people in them, and their long-term context."""

    inputs: CropInputs | FrameInputs | EncodedFeatures
    actor_index: ActorIndex
    bank: Tensor | None = None  # (clips, rows, width)
    memory: Tensor | None = None  # (clips, seconds, people, width)

    def to(self, device: torch.device) -> ActionBatch:
        """Move the batch to a device."""
        return to_device(self, device)


class CropInputs(NamedTuple):
    """The pixels for a network that sees a crop of each person."""

    clips: Tensor  # uint8 (crops, frames, size, size, 3): all the people, then each clip's scene if it is used


class FrameInputs(NamedTuple):
    """The pixels for a network that pools RoIs from whole frames."""

    clips: list[Tensor]  # uint8 (clips, frames, height, width, 3), for each run of clips of one shape
    rois: list[Tensor]  # (people, 5) for each run: the clip's index in the run, and a box in pixels


class EncodedFeatures(NamedTuple):
    """The encoder's output: a feature for each person and for each clip's scene."""

    actors: Tensor  # (people, times, width)
    scenes: Tensor  # (clips, times or cells, width); the middle axis is 0 if the scene is not used

    @classmethod
    def concat(cls, parts: Iterable[EncodedFeatures]) -> EncodedFeatures:
        """Concatenate the features of several batches."""
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def cpu(self) -> EncodedFeatures:
        """Move the features to the CPU."""
        return EncodedFeatures(self.actors.cpu(), self.scenes.cpu())


class ActorIndex(NamedTuple):
    """Says which clip of a batch each person belongs to."""

    clips: Tensor  # (people,): each person's clip
    slots: Tensor  # (people,): their position among that clip's people
    counts: Tensor  # (clips,): the number of people in each clip
    max_count: int
    person_seeds: Tensor | None = None  # (people,): dropout's seeds, in training
    clip_seeds: Tensor | None = None  # (clips,)

    @classmethod
    def of(cls, samples: Sequence[ClipSample]) -> ActorIndex:
        """Index the people of these samples, in their order."""
        counts = torch.tensor([len(sample.rows) for sample in samples])
        slots = torch.cat([torch.arange(len(sample.rows)) for sample in samples])
        return cls(torch.repeat_interleave(counts), slots, counts, int(counts.max()))

    def to_padded(self, people: Tensor, slots: int = 0) -> Tensor:
        """Group (people, width) by clip, into (clips, at least `slots`, width), padded with zeros."""
        table = people.new_zeros(len(self.counts), max(self.max_count, slots), people.shape[1])
        return table.index_put((self.clips, self.slots), people)


class ClipSample(NamedTuple):
    """One clip to read: a keyframe, some of its people, and the view to take of them."""

    keyframe: int
    rows: np.ndarray  # of the table of boxes
    view: ViewSpec


class KeyframeIndex:
    """A table of boxes, grouped by keyframe. Keyframes are numbered in order of video and then of time."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.keyframe_of = table.groupby(KEYFRAME).ngroup().to_numpy()  # for each row
        self.counts = np.bincount(self.keyframe_of)  # the number of boxes on each keyframe
        self._by_keyframe = np.argsort(self.keyframe_of, kind="stable")
        self.starts = np.cumsum(self.counts) - self.counts
        firsts = table.iloc[self._by_keyframe[self.starts]]
        self.video_of, self.videos = pd.factorize(firsts.video)  # each keyframe's video number, and the names
        self.seconds, self.boxes = firsts.seconds.to_numpy(), table[BOX].to_numpy(float)

    def rows_of(self, keyframe: int) -> np.ndarray:
        """Return the table's rows that are on a keyframe."""
        return self._by_keyframe[self.starts[keyframe] : self.starts[keyframe] + self.counts[keyframe]]

    def sample(self, keyframe: int, view: ViewSpec) -> ClipSample:
        """Return a sample of everyone on a keyframe."""
        return ClipSample(keyframe, self.rows_of(keyframe), view)

    def of_video(self, video: int) -> np.ndarray:
        """Return the numbers of a video's keyframes."""
        return np.arange(*np.searchsorted(self.video_of, [video, video + 1]))

    def in_batches(self, keyframes: np.ndarray) -> list[np.ndarray]:
        """Split keyframes into batches of about `PEOPLE_PER_BATCH` people, keeping each keyframe whole."""
        batch_of = (np.cumsum(self.counts[keyframes]) - self.counts[keyframes]) // PEOPLE_PER_BATCH
        return np.split(keyframes, np.flatnonzero(np.diff(batch_of)) + 1) if len(keyframes) else []


class InputSpec(NamedTuple):
    """The form in which a model takes a clip."""

    clip: ClipSettings
    whole_frames: bool  # frames with RoIs, and not a crop of each person
    scene: bool
    own_slow_frames: int  # SlowFast's alpha if its slow path has frames of its own, and otherwise 0


class InputReader(Protocol):
    """A source of network inputs for the keyframes of a table of boxes."""

    keyframes: KeyframeIndex

    def read(
        self, samples: Sequence[ClipSample], cropper: Cropper = crop_in_process
    ) -> CropInputs | FrameInputs | EncodedFeatures:
        """Read the inputs of these samples. The people come in the order of the samples' rows."""


class PixelReader:
    """Reads clips from the clip store, decoding each once for everyone in it.

    Clips that are read `in_order` of time also share their decoded frames.
    """

    def __init__(
        self, keyframes: KeyframeIndex, entries: Mapping[str, StoragePath], input_spec: InputSpec, in_order: bool = True
    ) -> None:
        self.keyframes, self.input_spec, self._in_order = keyframes, input_spec, in_order
        self.entries = [entries[name] for name in keyframes.videos]

    def read(self, samples: Sequence[ClipSample], cropper: Cropper = crop_in_process) -> CropInputs | FrameInputs:
        """Read the pixels of these samples."""
        return read_clips(self.keyframes, samples, self.input_spec, self._open, cropper)

    def files_of(self, video: int) -> Sequence[StoragePath]:
        """Return the files that reading a video needs."""
        return entry_files(self.entries[video])

    def _open(self, video: int) -> VideoReader:
        return open_stored(self.entries[video], self._in_order)


def read_clips(
    keyframes: KeyframeIndex,
    samples: Sequence[ClipSample],
    input_spec: InputSpec,
    open_video: Callable[[int], VideoReader],
    cropper: Cropper = crop_in_process,
) -> CropInputs | FrameInputs:
    """Read the pixels of these samples. `open_video` takes a video's number in `keyframes`."""
    clips = [
        _Clip(
            crop_params_for(keyframes, sample, input_spec.clip),
            open_video(keyframes.video_of[sample.keyframe]),
            input_spec.clip.times(keyframes.seconds[sample.keyframe], input_spec.own_slow_frames),
        )
        for sample in samples
    ]
    batch, requests = _plan_frames(clips) if input_spec.whole_frames else _plan_crops(clips, input_spec.scene)
    cropper(requests)
    return batch


def crop_params_for(keyframes: KeyframeIndex, sample: ClipSample, settings: ClipSettings) -> CropParams:
    """Draw a sample's crops.

    They are drawn for the whole keyframe, so a person's crop does not depend on who else is in the sample.
    """
    everyone = keyframes.rows_of(sample.keyframe)
    params = CropParams.for_view(settings, sample.view, keyframes.boxes[everyone])
    return replace(params, people=params.people[np.searchsorted(everyone, sample.rows)])


class _Clip(NamedTuple):
    params: CropParams
    video: VideoReader
    times: np.ndarray


def _plan_crops(clips: list[_Clip], scene: bool) -> tuple[CropInputs, list[CropRequest]]:
    """Return an empty batch of crops, and the requests that fill it."""
    counts, size = [len(clip.params.people) for clip in clips], clips[0].params.view.size
    batch = np.empty((sum(counts) + scene * len(clips), len(clips[0].times), size, size, 3), np.uint8)
    *people, scenes = np.split(batch, np.cumsum(counts))
    requests = [
        params.crop_request([*people[n], *scenes[n : n + 1]], video, times)
        for n, (params, video, times) in enumerate(clips)
    ]
    return CropInputs(torch.from_numpy(batch)), requests


def _plan_frames(clips: list[_Clip]) -> tuple[FrameInputs, list[CropRequest]]:
    """Return an empty batch of whole frames, and the requests that fill it."""
    frames, requests = FrameInputs([], []), []
    for (width, height), of_one_size in groupby(clips, lambda clip: clip.params.frame_size(clip.video)):
        run, rois = list(of_one_size), []
        pixels = np.empty((len(run), len(run[0].times), height, width, 3), np.uint8)
        for position, (params, video, times) in enumerate(run):
            requests.append(CropRequest([pixels[position]], video, times, FULL_FRAME[None], params.view.flip))
            rois.append(np.insert(params.people_in_frame(video), 0, position, axis=1))
        frames.clips.append(torch.from_numpy(pixels))
        frames.rois.append(torch.from_numpy(np.concatenate(rois)).float())
    return frames, requests
