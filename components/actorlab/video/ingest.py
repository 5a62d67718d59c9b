"""Writing a source video into the clip store."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from av.video.frame import PictureType
from pydantic import Field

from actorlab.core.places import Place, checksum, writing
from actorlab.core.section import Section, fingerprint
from actorlab.video import layout
from actorlab.video.media import Media, UnreadableVideo
from actorlab.video.pictures import Upright
from actorlab.video.source import Shown, open_source, shown_frames

KEY_JOINT = "+"
LAMBDA_PER_QUANTIZER = 118  # FFmpeg's FF_QP2LAMBDA


class StoreSettings(Section):
    quantizer: int = Field(2, ge=1, le=10, description="MPEG-4's: lower is closer to the source, larger and slower")
    max_short_side: int | None = Field(None, ge=16, description="Shrink larger videos; null keeps their size")

    def key(self, media: Media, hashes: list[str]) -> str:
        """A video's name in the store, given its files' hashes: what it shows, and then how it is stored."""
        content = fingerprint(hashes, media.fps, media.start, media.end)
        return f"{content}{KEY_JOINT}{fingerprint(layout.FORMAT_VERSION, self)[:12]}"


def is_stored(entry: Place) -> bool:
    return all(file.exists() for file in layout.files_of(entry))


def ingest(media: Media, entry: Place, settings: StoreSettings) -> None:
    """Store the video as `entry`.mp4 and `entry`.index. The index appears last."""
    video, index = layout.files_of(entry)
    with (
        open_source(media) as (source, first, rest),
        writing(index) as index_file,
        writing(video) as video_file,
    ):
        upright = Upright(first, source.pixel_aspect, settings.max_short_side, layout.LARGEST_SIDE)
        numbers: list[int] = []
        frames = _noting(shown_frames(media, source, chain([first], rest)), numbers)
        _encode(map(upright, frames), video_file, upright, settings.quantizer)
        timeline = source.timeline().of_frames(numbers)
        layout.Index(timeline, upright.width, upright.height, *_find_packets(video_file)).save(index_file)


def stored_entry(media: Media, store: Path, settings: StoreSettings) -> Path:
    """One video's entry, made now if it is missing. `prepare` shares it."""
    if not media.path.exists():
        raise UnreadableVideo(media.path, "there is no such file")
    entry = store / settings.key(media, list(map(checksum, media.files())))
    if not is_stored(entry):
        ingest(media, entry, settings)
    return entry


def _noting(frames: Iterator[Shown], numbers: list[int]) -> Iterator[av.VideoFrame]:
    for shown in frames:
        numbers.append(shown.number)
        yield shown.frame


def _encode(frames: Iterator[av.VideoFrame], path: Path, size: Upright, quantizer: int) -> None:
    options = {
        **dict.fromkeys(("qmin", "qmax"), str(quantizer)),
        **dict.fromkeys(("lmin", "lmax"), str(quantizer * LAMBDA_PER_QUANTIZER)),
        # A block whose change is a few faint specks is left as it was, which saves a fifth of the decoding.
        **dict.fromkeys(("luma_elim_threshold", "chroma_elim_threshold"), "-7"),
        "g": str(layout.BLOCK),
        "sc_threshold": str(2**30),  # no keyframes but ours
        "flags": "+bitexact",  # the same bytes from every processor
    }
    with av.open(path, "w") as container:
        # The rate is nominal: real times are in the index.
        stream = container.add_stream(layout.CODEC, rate=30, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width, stream.cctx.height = size.width + size.width % 2, size.height + size.height % 2
        stream.cctx.thread_count = 1  # the output depends on the thread count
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
        return offsets, stream.cctx.extradata or b""
