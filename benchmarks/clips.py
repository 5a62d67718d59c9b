"""Random training clips on one core: our store against MMAction2's JPEG pipeline.

Both read 32 frames at stride 2 from 480p, crop the same box, resize it to 224 and flip it or not.
"""

import json
import sys
import tempfile
from pathlib import Path

import av
import cv2
import numpy as np
import pandas as pd

from actorlab.components.action.batches import Keyframes, Pick, PixelReader, Sight
from actorlab.components.data.tables import BOX
from actorlab.components.video.clips import ClipSettings, Look
from actorlab.components.video.crops import to_pixels
from actorlab.components.video.ingest import StoreSettings, ingest
from actorlab.components.video.media import Media
from actorlab.components.video.reader import open_stored
from benchmarks.footage import videos
from benchmarks.harness import MMACTION2, processor, race, use_peer

FRAMES, STRIDE, SIZE, CLIPS = 32, 2, 224, 30
# Two lossy copies of the same frames agree this well; neighbouring frames do not.
LEAST_PSNR = 35


class PeerPipeline:
    """MMAction2's training transforms, with the crop given to them and not drawn at random."""

    def __init__(self, folder: Path) -> None:
        sys.path.append(str(use_peer("mmaction2", MMACTION2)))
        from mmaction.datasets.transforms import Flip, FormatShape, RandomCrop, RawFrameDecode, Resize

        self._folder = str(folder)
        self._decode, self._crop = RawFrameDecode(), RandomCrop(SIZE)._crop_imgs
        self._resize, self._format = Resize((SIZE, SIZE), keep_ratio=False), FormatShape("NCTHW", collapse=True)
        self._flips = Flip(flip_ratio=0), Flip(flip_ratio=1)

    def read(self, keyframe: int, rectangle: np.ndarray, flip: bool) -> np.ndarray:
        numbers = keyframe + (np.arange(FRAMES) - FRAMES // 2) * STRIDE
        request = {"frame_dir": self._folder, "filename_tmpl": "{:05}.jpg", "frame_inds": numbers}
        clip = self._decode(request | {"modality": "RGB", "num_clips": 1, "clip_len": FRAMES})
        clip["imgs"] = self._crop(clip["imgs"], rectangle)
        return self._format(self._flips[flip](self._resize(clip)))["imgs"]


def dump_jpegs(source: Path, folder: Path, width: int, height: int) -> None:
    """At OpenCV's default quality of 95, as MMAction2's own frame extractor writes them."""
    with av.open(source) as container:
        for number, frame in enumerate(container.decode(video=0)):
            picture = frame.reformat(width, height, "yuv420p", interpolation="BICUBIC").to_ndarray(format="bgr24")
            cv2.imwrite(str(folder / f"{number:05}.jpg"), picture)


def measure(source: Path, folder: Path) -> dict[str, float]:
    folder.mkdir()
    entry = folder / "stored"
    ingest(Media(source), entry, StoreSettings(max_short_side=480))
    video = open_stored(entry)
    dump_jpegs(source, folder, video.width, video.height)

    rng, starts = np.random.default_rng(0), video.timeline.starts
    keyframes = rng.choice(np.arange(FRAMES, len(starts) - FRAMES), CLIPS, replace=False)
    boxes = np.hstack([rng.uniform(0, 0.3, (CLIPS, 2)), rng.uniform(0.7, 1, (CLIPS, 2))])
    flips = (rng.random(CLIPS) < 0.5).tolist()
    table = pd.DataFrame(boxes, columns=BOX).assign(video="video", seconds=starts[keyframes])
    settings = ClipSettings(
        frames=FRAMES, stride=STRIDE, size=SIZE, expand=1, fps=len(starts) / video.timeline.duration
    )
    people, sight = Keyframes(table), Sight(settings, whole_frames=False, scene=False, own_slow_frames=False)
    reader, pipeline = PixelReader(people, {"video": entry}, sight, False), PeerPipeline(folder)
    rectangles = to_pixels(boxes, video.width, video.height)

    def ours(clip: int) -> np.ndarray:
        return reader.read([Pick(people.keyframe_of[clip], np.array([clip]), Look(SIZE, flips[clip]))]).clips[0].numpy()

    def peer(clip: int) -> np.ndarray:
        return pipeline.read(keyframes[clip], rectangles[clip], flips[clip])

    agreement = min(cv2.PSNR(ours(clip), peer(clip).transpose(1, 2, 3, 0).copy()) for clip in range(CLIPS))
    if agreement < LEAST_PSNR:
        sys.exit(f"The two pipelines give different clips of {source}: {agreement:.1f} dB.")
    times = race(lambda: [ours(c).shape for c in range(CLIPS)], lambda: [peer(c).shape for c in range(CLIPS)], CLIPS)
    jpeg_bytes = sum(path.stat().st_size for path in folder.glob("*.jpg"))
    our_bytes = sum(path.stat().st_size for path in folder.glob("stored.*"))
    return times | {"agreement_db": round(agreement, 1), "disk_ratio": round(jpeg_bytes / our_bytes, 1)}


def main() -> None:
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = {name: measure(path, Path(scratch, name)) for name, path in videos(Path(scratch)).items()}
    for name, figures in inputs.items():
        print(name, *(f"{key}={value}" for key, value in figures.items()), file=sys.stderr)
    worst = min(figures["ratio"] for figures in inputs.values())
    print(json.dumps({"name": "clips", "ratio": worst, "peer": "MMAction2 1.2.0", "cpu": processor(), **inputs}))


if __name__ == "__main__":
    main()
