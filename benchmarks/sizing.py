"""The rates behind the sizing table in docs/cluster.md, on one core, for the crcnn-ava recipe. It has no peer."""

import json
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from actorlab.config.settings import RECIPES, load_settings
from actorlab.data.tables import BOX
from actorlab.models.action.backbones.base import BackboneSpec
from actorlab.models.action.batches import ActionBatch, ActorIndex, ClipSample, KeyframeIndex, PixelReader
from actorlab.models.action.card import ModelCard
from actorlab.tuning.cost import count_gflops
from actorlab.video.clips import ViewSpec
from actorlab.video.media import Media
from actorlab.video.store import StoreSettings, entry_files, ingest, open_stored
from benchmarks.harness import cpu_name
from benchmarks.videos import benchmark_videos

CLIPS = 100


def recipe_card(*overrides: str) -> ModelCard:
    """Return the card of the recipe's model, without a feature bank."""
    settings = load_settings(RECIPES / "crcnn-ava.yaml", ["action.bank={}", *overrides])
    parts = {"store": settings.store, "clip": settings.clip, "action": settings.action}
    return ModelCard(classes=tuple(map(str, range(80))), multi_label=True, blueprint=BackboneSpec(), **parts)


def random_clip_reader(entry: Path, card: ModelCard) -> PixelReader:
    """Return a reader of random boxes at random times of one stored video."""
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0, 0.3, (CLIPS, 2)), rng.uniform(0.7, 1, (CLIPS, 2))])
    seconds = rng.uniform(1.5, open_stored(entry).timeline.duration - 1.5, CLIPS)
    table = pd.DataFrame(boxes, columns=BOX).assign(video="video", seconds=seconds)
    return PixelReader(KeyframeIndex(table), {"video": entry}, card.input_spec, in_order=False)


def clip_samples(reader: PixelReader, number: int) -> list[ClipSample]:
    """Return a batch of one training sample, for the keyframe with this index."""
    return [ClipSample(number, reader.keyframes.rows_of(number), ViewSpec(224, False, (number,)))]


def video_rates(source: Path, entry: Path) -> dict[str, float]:
    """Measure how fast a video is ingested, its stored size, and the time to read a sample."""
    began = time.process_time()
    ingest(Media(source), entry, StoreSettings(max_short_side=480))
    storing, video, reader = time.process_time() - began, open_stored(entry), random_clip_reader(entry, recipe_card())
    began = time.process_time()
    for number in range(CLIPS):
        reader.read(clip_samples(reader, number))
    pixels = video.width * video.height * len(video.timeline.starts)
    return {
        "stored_megapixels_per_second": round(pixels / storing / 1e6, 1),
        "bytes_per_pixel": round(sum(file.stat().st_size for file in entry_files(entry)) / pixels, 4),
        "box_and_scene_ms": round(1000 * (time.process_time() - began) / CLIPS, 1),
    }


def training_gflops(entry: Path, card: ModelCard) -> int:
    """Count the GFLOPs of a forward and backward pass over one box."""
    reader, network = random_clip_reader(entry, card), card.build()
    batch = ActionBatch(reader.read(clip_samples(reader, 0)), ActorIndex.of(clip_samples(reader, 0)))
    return round(count_gflops(lambda: network(batch)[0].sum().backward()))


def main() -> None:
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rates = {name: video_rates(path, Path(scratch, name)) for name, path in benchmark_videos(Path(scratch)).items()}
        stages = {"first_stage_gflops": recipe_card("action.scene=none"), "second_stage_gflops": recipe_card()}
        work = {name: training_gflops(Path(scratch, "generated"), card) for name, card in stages.items()}
    print(json.dumps({"name": "sizing", "cpu": cpu_name(), **rates, **work}))


if __name__ == "__main__":
    main()
