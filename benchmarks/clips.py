"""Random training clips on one core: our store against MMAction2's JPEG pipeline.

Both read 32 frames at stride 2 from 480p, crop the same box, resize it to 224 and flip it or not.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from actorlab.data.tables import BOX
from actorlab.models.action.batches import ClipSample, InputSpec, KeyframeIndex, PixelReader
from actorlab.video.clips import ClipSettings, ViewSpec, to_pixel_boxes
from benchmarks.harness import MMACTION2, add_peer_to_path, print_result, time_against_peer
from benchmarks.videos import FRAME, VideoCopies, on_each_video

FRAMES, STRIDE, SIZE, CLIPS = 32, 2, 224, 30
PEER = "MMAction2 1.2.0"
# Two lossy copies of the same frames agree this well; neighbouring frames do not.
MIN_PSNR = 35


class PeerPipeline:
    """MMAction2's training transforms, with the crop given to them and not drawn at random."""

    def __init__(self, folder: Path) -> None:
        add_peer_to_path("mmaction2", MMACTION2)
        from mmaction.datasets.transforms import Flip, FormatShape, RandomCrop, RawFrameDecode, Resize

        self._folder = str(folder)
        self._decode, self._crop = RawFrameDecode(), RandomCrop(SIZE)._crop_imgs
        self._resize, self._format = Resize((SIZE, SIZE), keep_ratio=False), FormatShape("NCTHW", collapse=True)
        self._flips = Flip(flip_ratio=0), Flip(flip_ratio=1)

    def read(self, keyframe: int, rectangle: np.ndarray, flip: bool) -> np.ndarray:
        """Return the cropped clip around a keyframe, as (3, frames, height, width)."""
        numbers = keyframe + (np.arange(FRAMES) - FRAMES // 2) * STRIDE
        request = {"frame_dir": self._folder, "filename_tmpl": FRAME, "frame_inds": numbers}
        clip = self._decode(request | {"modality": "RGB", "num_clips": 1, "clip_len": FRAMES})
        clip["imgs"] = self._crop(clip["imgs"], rectangle)
        return self._format(self._flips[flip](self._resize(clip)))["imgs"]


def time_clips(copies: VideoCopies, keyframes: np.ndarray, in_order: bool) -> dict[str, float]:
    """Check that both pipelines read the same clip around each of these frames, and time them."""
    rng, video, clips = np.random.default_rng(0), copies.stored, range(len(keyframes))
    boxes = np.hstack([rng.uniform(0, 0.3, (len(clips), 2)), rng.uniform(0.7, 1, (len(clips), 2))])
    flips, rectangles = (rng.random(len(clips)) < 0.5).tolist(), to_pixel_boxes(boxes, video.width, video.height)
    starts = video.timeline.starts
    people = KeyframeIndex(pd.DataFrame(boxes, columns=BOX).assign(video="video", seconds=starts[keyframes]))
    settings = ClipSettings(
        frames=FRAMES, stride=STRIDE, size=SIZE, expand=1, fps=len(starts) / video.timeline.duration
    )
    input_spec = InputSpec(settings, whole_frames=False, scene=False, own_slow_frames=False)
    reader, pipeline = PixelReader(people, {"video": video.entry}, input_spec, in_order), PeerPipeline(copies.frames)

    def ours(clip: int) -> np.ndarray:
        return (
            reader.read([ClipSample(people.keyframe_of[clip], np.array([clip]), ViewSpec(SIZE, flips[clip]))])
            .clips[0]
            .numpy()
        )

    def peer(clip: int) -> np.ndarray:
        return pipeline.read(keyframes[clip], rectangles[clip], flips[clip])

    agreement = min(cv2.PSNR(ours(clip), peer(clip).transpose(1, 2, 3, 0).copy()) for clip in clips)
    if agreement < MIN_PSNR:
        sys.exit(f"The two pipelines give different clips of {copies.source}: {agreement:.1f} dB.")
    times = time_against_peer(
        lambda: [ours(c).shape for c in clips], lambda: [peer(c).shape for c in clips], len(clips)
    )
    return times | {"agreement_db": round(agreement, 1)}


def measure(copies: VideoCopies) -> dict[str, float]:
    """Time clips at random positions in the video."""
    inner = np.arange(FRAMES, len(copies.stored.timeline.starts) - FRAMES)
    return time_clips(copies, np.random.default_rng(0).choice(inner, CLIPS, replace=False), in_order=False)


if __name__ == "__main__":
    print_result("clips", PEER, on_each_video(measure))
