"""The cache of a fixed encoder's features, which are computed once for each video and kept on disk."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from actorlab.core.executor import Executor
from actorlab.core.paths import StoragePath, cached_copy, existing_paths, staged_write
from actorlab.core.progress import progress_bar
from actorlab.core.section import fingerprint
from actorlab.models.action.backbones.build import installed_source
from actorlab.models.action.batches import ActionBatch, ActorIndex, ClipSample, EncodedFeatures, PixelReader
from actorlab.models.action.card import ModelCard
from actorlab.models.action.network import ActionNetwork
from actorlab.models.weights import StateDict
from actorlab.video.clips import Cropper, ViewSpec, crop_in_process

# Gives the views of a keyframe, from its video's name in the store and its time.
ViewsOfKeyframe = Callable[[str, float], list[ViewSpec]]


class FeatureReader:
    """Reads cached features in place of a `PixelReader`'s pixels. It can read only the views that it was given."""

    def __init__(
        self,
        pixels: PixelReader,
        views: ViewsOfKeyframe,
        card: ModelCard,
        network: ActionNetwork,
        cache_dir: StoragePath,
        executor: Executor = map,
        loaders: int | None = None,
    ) -> None:
        """Compute the features that `cache_dir` lacks."""
        self.keyframes, self._pixels, self._views = pixels.keyframes, pixels, views
        weights = {name: tensor.cpu() for name, tensor in network.encoder.state_dict().items()}
        encoder, keyframes = _encoder_fingerprint(card, weights), self.keyframes
        self._paths = []
        for video, entry in enumerate(pixels.entries):
            numbers = keyframes.of_video(video)
            boxes = [keyframes.boxes[keyframes.rows_of(number)].tolist() for number in numbers]
            video_views = [(seconds, views(entry.name, seconds)) for seconds in keyframes.seconds[numbers].tolist()]
            self._paths.append(cache_dir / f"{fingerprint(encoder, entry.name, video_views, boxes)}.safetensors")
        cached = existing_paths(self._paths)
        if jobs := [(video, path) for video, path in enumerate(self._paths) if path not in cached]:
            encode = _EncodeVideos(pixels, views, card, weights, loaders)
            with progress_bar("Computing features", sum(map(encode.size, jobs)), "person") as bar:
                for done in executor(encode, jobs):
                    bar.update(done)

    def views_at(self, keyframe: int) -> list[ViewSpec]:
        """Return the cached views of a keyframe."""
        return self._views(
            self._pixels.entries[self.keyframes.video_of[keyframe]].name, self.keyframes.seconds[keyframe]
        )

    def files_of(self, video: int) -> Sequence[StoragePath]:
        """Return the files that reading a video needs."""
        return [self._paths[video]]

    def read(self, samples: Sequence[ClipSample], cropper: Cropper = crop_in_process) -> EncodedFeatures:
        """Read the features of these samples."""
        return EncodedFeatures.concat(map(self._read_clip, samples))

    def _read_clip(self, sample: ClipSample) -> EncodedFeatures:
        keyframes, number = self.keyframes, int(sample.keyframe)
        video, view = keyframes.video_of[number], self.views_at(number).index(sample.view)
        first = int(keyframes.of_video(video)[0])
        start = int(keyframes.starts[number] - keyframes.starts[first])
        with cached_copy(self._paths[video]) as path, safe_open(path, "pt") as file:
            everyone = file.get_slice(f"actors{view}")[start : start + int(keyframes.counts[number])]
            scenes = file.get_slice(f"scenes{view}")
            scene = scenes[number - first : number - first + 1] if all(scenes.get_shape()) else everyone[:1, :0]
            return EncodedFeatures(everyone[np.searchsorted(keyframes.rows_of(number), sample.rows)], scene.clone())


@dataclass(frozen=True)
class _EncodeVideos:
    """The workload that writes one video's features in each job. Every process builds its own network."""

    pixels: PixelReader
    views: ViewsOfKeyframe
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
        (video, path), keyframes, hardware = job, self.pixels.keyframes, self.card.hardware(self.loaders)
        views = self.views(self.pixels.entries[video].name, 0)
        keys = list(product(range(len(views)), keyframes.in_batches(keyframes.of_video(video))))
        with staged_write(path) as draft:
            spools: dict[str, _Spool] = {}
            for (view, _), batch in zip(keys, hardware.prefetch(self._read, keys), strict=True):
                with hardware.autocast():
                    features = self.network.encode(batch.to(hardware.device))
                for name, tensor in features._asdict().items():
                    spool = spools.setdefault(f"{name}{view}", _Spool(draft.with_name(f"{name}{view}")))
                    # Augmented views take most of the disk, and no score depends on their last digits.
                    spool.append((tensor if views[view].seed is None else tensor.half()).cpu())
            save_file({name: spool.mapped() for name, spool in spools.items()}, draft)
        return self.size(job)

    def _read(self, key: tuple[int, np.ndarray], cropper: Cropper) -> ActionBatch:
        (view, numbers), keyframes = key, self.pixels.keyframes
        name = self.pixels.entries[keyframes.video_of[numbers[0]]].name
        samples = [keyframes.sample(n, self.views(name, keyframes.seconds[n])[view]) for n in numbers]
        return ActionBatch(self.pixels.read(samples, cropper), ActorIndex.of(samples))


class _Spool:
    """A tensor that grows along its first axis in a file, since a long video of a crowd would not fit in memory."""

    def __init__(self, path: Path) -> None:
        self._path, self._rows, self._latest = path, 0, torch.empty(0)

    def append(self, rows: torch.Tensor) -> None:
        self._rows, self._latest = self._rows + len(rows), rows
        with self._path.open("ab") as file:
            rows.numpy().tofile(file)

    def mapped(self) -> torch.Tensor:
        shape = torch.Size([self._rows, *self._latest.shape[1:]])
        return torch.from_file(str(self._path), shared=True, size=shape.numel(), dtype=self._latest.dtype).view(shape)


def _encoder_fingerprint(card: ModelCard, weights: StateDict) -> str:
    """Hash everything that determines a feature. The head is left out, so that different heads share a cache."""
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.contiguous().numpy().data)
    parts = card.action.model_dump(
        mode="json", include={"backbone", "actor", "roi_aligned", "centre", "moments", "temporal", "scene"}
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
