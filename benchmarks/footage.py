"""Videos to measure on."""

import os
from pathlib import Path

import av
import cv2
import numpy as np


def videos(scratch: Path, frames: int = 800) -> dict[str, Path]:
    """A generated one always, and PETS 2009 where ACTORLAB_TEST_DATA holds it."""
    found = {"generated": generated(scratch / "generated.mp4", frames=frames)}
    if "ACTORLAB_TEST_DATA" in os.environ:
        found["pets2009"] = Path(os.environ["ACTORLAB_TEST_DATA"], "data/pets2009/S2L1.avi")
    return found


def generated(path: Path, width: int = 854, height: int = 480, frames: int = 300) -> Path:
    """A slow pan over texture at several scales, crossed by textured blocks."""
    rng = np.random.default_rng(0)
    canvas = np.full((height + frames, width + frames, 3), 128.0)
    for grain, strength, channels in ((96, 35, 3), (24, 18, 1), (6, 8, 1), (2, 3, 1)):
        noise = rng.normal(0, strength, (canvas.shape[0] // grain, canvas.shape[1] // grain, channels))
        canvas += np.atleast_3d(cv2.resize(noise, canvas.shape[1::-1], interpolation=cv2.INTER_CUBIC))
    canvas = canvas.clip(0, 255).astype(np.uint8)
    walkers = rng.integers([0, 0, -4], [width, height - 160, 5], (8, 3))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"crf": "18", "preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = width, height
        for number in range(frames):
            picture = canvas[number // 3 :, number // 2 :][:height, :width].copy()
            for start, top, speed in walkers:
                left = (start + speed * number) % (width - 60)
                picture[top : top + 160, left : left + 60] = canvas[top : top + 160, start : start + 60, ::-1]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path


def looped(source: Path, minutes: int, path: Path) -> Path:
    """The source over and over, with no new encoding."""
    with av.open(source) as reading, av.open(path, "w") as writing:
        stream = writing.add_stream_from_template(original := reading.streams.video[0])
        packets = [(bytes(one), one.pts, one.dts, one.is_keyframe) for one in reading.demux(original) if one.size]
        for shift in range(0, int(60 * minutes / original.time_base), original.duration):
            for content, pts, dts, is_keyframe in packets:
                packet = av.Packet(content)
                packet.pts, packet.dts, packet.is_keyframe = pts + shift, dts + shift, is_keyframe
                packet.stream, packet.time_base = stream, original.time_base
                writing.mux(packet)
    return path
