"""A fixed encoder's answers, computed once for each video and kept on disk."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from actorlab.core.executor import Executor
from actorlab.core.paths import StoragePath, cached_copy, existing_paths, staged_write
from actorlab.core.progress import progress_bar
from actorlab.core.section import fingerprint
from actorlab.models.action.backbones.custom import installed_source
from actorlab.models.action.batches import ActionBatch, ActorIndex, ClipSample, EncodedFeatures, PixelReader
from actorlab.models.action.card import ModelCard
from actorlab.models.action.network import ActionNetwork
from actorlab.models.weights import StateDict
from actorlab.video.clips import Cropper, ViewSpec, crop_in_process

# The looks at a keyframe, given its video's name in the store and its time.
Looks = Callable[[str, float], list[ViewSpec]]


class FeatureReader:
    """Reads as a `PixelReader` does, but only with the looks that it was made for."""

    def __init__(
        self,
        pixels: PixelReader,
        looks: Looks,
        card: ModelCard,
        network: ActionNetwork,
        kept: StoragePath,
        spread: Executor = map,
        loaders: int | None = None,
    ) -> None:
        """What the folder `kept` lacks is computed now."""
        self.keyframes, self._pixels, self._looks = pixels.keyframes, pixels, looks
        weights = {name: tensor.cpu() for name, tensor in network.encoder.state_dict().items()}
        identity, keyframes = _identity(card, weights), self.keyframes
        self._places = []
        for video, entry in enumerate(pixels.entries):
            numbers = keyframes.of_video(video)
            boxes = [keyframes.boxes[keyframes.rows_of(number)].tolist() for number in numbers]
            seen = [(seconds, looks(entry.name, seconds)) for seconds in keyframes.seconds[numbers].tolist()]
            self._places.append(kept / f"{fingerprint(identity, entry.name, seen, boxes)}.safetensors")
        made = existing_paths(self._places)
        if jobs := [(video, place) for video, place in enumerate(self._places) if place not in made]:
            encoding = _Encoding(pixels, looks, card, weights, loaders)
            with progress_bar("Computing features", sum(map(encoding.size, jobs)), "person") as bar:
                for done in spread(encoding, jobs):
                    bar.update(done)

    def looks_at(self, keyframe: int) -> list[ViewSpec]:
        return self._looks(
            self._pixels.entries[self.keyframes.video_of[keyframe]].name, self.keyframes.seconds[keyframe]
        )

    def files_of(self, video: int) -> Sequence[StoragePath]:
        return [self._places[video]]

    def read(self, picks: Sequence[ClipSample], cropper: Cropper = crop_in_process) -> EncodedFeatures:
        return EncodedFeatures.joined(map(self._read_clip, picks))

    def _read_clip(self, pick: ClipSample) -> EncodedFeatures:
        keyframes, number = self.keyframes, int(pick.keyframe)
        video, look = keyframes.video_of[number], self.looks_at(number).index(pick.view)
        first = int(keyframes.of_video(video)[0])
        start = int(keyframes.starts[number] - keyframes.starts[first])
        with cached_copy(self._places[video]) as path, safe_open(path, "pt") as file:
            everyone = file.get_slice(f"actors{look}")[start : start + int(keyframes.counts[number])]
            scenes = file.get_slice(f"scenes{look}")
            scene = scenes[number - first : number - first + 1] if all(scenes.get_shape()) else everyone[:1, :0]
            return EncodedFeatures(everyone[np.searchsorted(keyframes.rows_of(number), pick.rows)], scene.clone())


@dataclass(frozen=True)
class _Encoding:
    """It is pickled to each process that shares the work, and builds its network there."""

    pixels: PixelReader
    looks: Looks
    card: ModelCard
    weights: StateDict
    loaders: int | None

    @cached_property
    def network(self) -> ActionNetwork:
        network = self.card.build()
        network.encoder.load_state_dict(self.weights)
        return network.to(self.card.hardware().device).eval()

    def size(self, job: tuple[int, StoragePath]) -> int:
        keyframes = self.pixels.keyframes
        return int(keyframes.counts[keyframes.of_video(job[0])].sum())

    def reads(self, job: tuple[int, StoragePath]) -> Sequence[StoragePath]:
        return self.pixels.files_of(job[0])

    @torch.no_grad()
    def __call__(self, job: tuple[int, StoragePath]) -> int:
        (video, place), keyframes, hardware = job, self.pixels.keyframes, self.card.hardware(self.loaders)
        numbers, parts = keyframes.of_video(video), defaultdict(list)
        looks = self.looks(self.pixels.entries[video].name, 0)
        keys = list(product(range(len(looks)), keyframes.in_batches(numbers)))
        for (look, _), batch in zip(keys, hardware.prefetch(self._read, keys), strict=True):
            with hardware.autocast():
                features = self.network.encode(batch.to(hardware.device))
            for name, tensor in features._asdict().items():
                # Augmented looks take most of the disk, and no score depends on their last digits.
                parts[f"{name}{look}"].append((tensor if looks[look].seed is None else tensor.half()).cpu())
        with staged_write(place) as draft:
            save_file({name: torch.cat(tensors) for name, tensors in parts.items()}, draft)
        return self.size(job)

    def _read(self, key: tuple[int, np.ndarray], cropper: Cropper) -> ActionBatch:
        (look, numbers), keyframes = key, self.pixels.keyframes
        name = self.pixels.entries[keyframes.video_of[numbers[0]]].name
        picks = [ClipSample(n, keyframes.rows_of(n), self.looks(name, keyframes.seconds[n])[look]) for n in numbers]
        return ActionBatch(self.pixels.read(picks, cropper), ActorIndex.of(picks))


def _identity(card: ModelCard, weights: StateDict) -> str:
    """Of everything that decides a feature, and of nothing in the head, so that heads are compared for free."""
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.contiguous().numpy().data)
    parts = card.action.model_dump(
        mode="json", include={"backbone", "actor", "roi_aligned", "centre", "temporal", "scene"}
    )
    clip = card.clip.model_dump(mode="json", exclude={"size", "test_size", "flip", "test_flip", "flip_swaps"})
    return fingerprint(
        digest.hexdigest(),
        parts,
        card.blueprint,
        clip,
        installed_source(card.action.backbone, card.blueprint.code),
        card.full_precision,
    )
