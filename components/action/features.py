"""A fixed encoder's answers, computed once for each video and kept on disk."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from actorlab.components.action.batches import Batch, Features, Pick, PixelReader, Seating
from actorlab.components.action.card import ModelCard
from actorlab.components.action.model import ActionNetwork
from actorlab.components.atomic import replacing
from actorlab.components.progress import progress_bar
from actorlab.components.section import fingerprint
from actorlab.components.video.clips import Look
from actorlab.components.weights import Tensors

# Runs a function on each job, here or on a cluster, and yields the results in any order.
Spread = Callable[[Callable[..., int], Sequence[object]], Iterable[int]]


class FeatureReader:
    """Reads as a `PixelReader` does, but only with the looks that it was made for."""

    def __init__(
        self,
        pixels: PixelReader,
        looks: Callable[[float], list[Look]],
        card: ModelCard,
        network: ActionNetwork,
        kept: Path,
        spread: Spread = map,
    ) -> None:
        """`looks` gives those of a keyframe at some time. What the folder `kept` lacks is computed now."""
        self.keyframes, self._looks = pixels.keyframes, looks
        weights = {name: tensor.cpu() for name, tensor in network.encoder.state_dict().items()}
        identity, keyframes = _identity(card, weights), self.keyframes
        self._paths, jobs, people = [], [], 0
        for video, entry in enumerate(pixels.entries):
            numbers = keyframes.of_video(video)
            boxes = [keyframes.boxes[keyframes.rows_of(number)].tolist() for number in numbers]
            seen = [(seconds, looks(seconds)) for seconds in keyframes.seconds[numbers].tolist()]
            self._paths.append(path := kept / f"{fingerprint(identity, entry.name, seen, boxes)}.safetensors")
            if not path.exists():
                jobs.append((video, path))
                people += int(keyframes.counts[numbers].sum())
        if jobs:
            with progress_bar("Computing features", people, "person") as bar:
                for done in spread(_Encoding(pixels, looks, card, weights), jobs):
                    bar.update(done)

    def read(self, picks: Sequence[Pick]) -> Features:
        return Features(*map(torch.cat, zip(*map(self._read_clip, picks), strict=True)))

    def _read_clip(self, pick: Pick) -> Features:
        keyframes, number = self.keyframes, int(pick.keyframe)
        video, look = keyframes.video_of[number], self._looks(keyframes.seconds[number]).index(pick.look)
        first = int(keyframes.of_video(video)[0])
        start = int(keyframes.starts[number] - keyframes.starts[first])
        with safe_open(self._paths[video], "pt") as file:
            everyone = file.get_slice(f"actors{look}")[start : start + int(keyframes.counts[number])]
            scenes = file.get_slice(f"scenes{look}")
            scene = scenes[number - first : number - first + 1] if all(scenes.get_shape()) else everyone[:1, :0]
            return Features(everyone[np.searchsorted(keyframes.rows_of(number), pick.rows)], scene.clone())


@dataclass(frozen=True)
class _Encoding:
    """It is pickled to each process that shares the work, and builds its network there."""

    pixels: PixelReader
    looks: Callable[[float], list[Look]]
    card: ModelCard
    weights: Tensors

    @cached_property
    def network(self) -> ActionNetwork:
        network = self.card.build()
        network.encoder.load_state_dict(self.weights)
        return network.to(self.card.hardware().device).eval()

    @torch.no_grad()
    def __call__(self, job: tuple[int, Path]) -> int:
        (video, path), keyframes, hardware = job, self.pixels.keyframes, self.card.hardware()
        numbers, tensors = keyframes.of_video(video), {}
        for look in range(len(self.looks(0))):
            parts = []
            for batch in hardware.prefetch(partial(self._read, look), keyframes.in_batches(numbers)):
                with hardware.autocast():
                    parts.append([one.cpu() for one in self.network.encode(batch.to(hardware.device))])
            tensors[f"actors{look}"], tensors[f"scenes{look}"] = map(torch.cat, zip(*parts, strict=True))
        with replacing(path) as draft:
            save_file(tensors, draft)
        return int(keyframes.counts[numbers].sum())

    def _read(self, look: int, numbers: np.ndarray) -> Batch:
        keyframes = self.pixels.keyframes
        picks = [Pick(n, keyframes.rows_of(n), self.looks(keyframes.seconds[n])[look]) for n in numbers]
        return Batch(self.pixels.read(picks), Seating.of(picks))


def _identity(card: ModelCard, weights: Tensors) -> str:
    """Of everything that decides a feature, and of nothing in the head, so that heads are compared for free."""
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.contiguous().numpy().data)
    parts = card.action.model_dump(mode="json", include={"backbone", "actor", "roi_aligned", "temporal", "scene"})
    clip = card.clip.model_dump(mode="json", exclude={"size", "test_size", "flip", "test_flip", "flip_swaps"})
    return fingerprint(digest.hexdigest(), parts, card.blueprint, clip, card.hardware().bf16)
