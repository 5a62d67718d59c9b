"""Writing a source video into the clip store."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from av.video.frame import PictureType
from pydantic import Field

from actorlab.components.atomic import replacing
from actorlab.components.section import Section, fingerprint
from actorlab.components.video import layout
from actorlab.components.video.pictures import Upright
from actorlab.components.video.source import UnreadableVideo, open_source


class StoreSettings(Section):
    quantizer: int = Field(21, ge=1, le=51, description="x264's QP: lower is closer to the source, and larger")
    max_short_side: int | None = Field(None, ge=16, description="Shrink larger videos; null keeps their size")

    def key(self, content_hash: str) -> str:
        """The name in the store of the video with this content."""
        return fingerprint(layout.FORMAT_VERSION, content_hash, self)


def is_stored(entry: Path) -> bool:
    return entry.with_suffix(".index").exists() and entry.with_suffix(".mp4").exists()


def ingest(path: Path, entry: Path, settings: StoreSettings) -> None:
    """Store the video at `path` as `entry`.mp4 and `entry`.index. The index appears last."""
    with (
        open_source(path) as source,
        replacing(entry.with_suffix(".index")) as index_file,
        replacing(entry.with_suffix(".mp4")) as video_file,
    ):
        frames = source.frames()
        first = next(frames, None)
        if first is None:
            raise UnreadableVideo(path, "it has no frames")
        upright = Upright(first, source.pixel_aspect, settings.max_short_side)
        _encode(map(upright, chain([first], frames)), video_file, upright, settings.quantizer)
        offsets, decoder_setup = _find_packets(video_file)
        layout.Index(source.timeline(), upright.width, upright.height, offsets, decoder_setup).save(index_file)


def _encode(frames: Iterator[av.VideoFrame], path: Path, size: Upright, quantizer: int) -> None:
    options = {
        "preset": "superfast",
        "tune": "fastdecode,psnr",
        "qp": str(quantizer),
        "forced-idr": "1",
        "x264-params": "bframes=0:scenecut=0:colormatrix=smpte170m",
    }
    with av.open(path, "w") as container:
        # The rate is nominal: real times are in the index.
        stream = container.add_stream("libx264", rate=30, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = size.width + size.width % 2, size.height + size.height % 2
        stream.thread_count = 1  # x264's output depends on the thread count
        for position, frame in enumerate(_in_runs(frames)):
            frame.pts = position
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _in_runs(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    while block := list(islice(frames, layout.BLOCK)):
        for run_start in block[:2]:
            run_start.pict_type = PictureType.I
        yield from block[0::2] + block[1::2]


def _find_packets(path: Path) -> tuple[np.ndarray, bytes]:
    with av.open(path) as container:
        stream = container.streams.video[0]
        spans = np.array([(entry.pos, entry.size) for entry in stream.index_entries])
        offsets = np.append(spans[:, 0], spans[-1].sum())
        assert (np.diff(offsets) == spans[:, 1]).all(), "the reader relies on packets lying end to end"
        return offsets, stream.codec_context.extradata or b""
