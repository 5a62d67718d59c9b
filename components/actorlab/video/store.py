"""The clip store, which holds each video re-encoded for fast random access.

A video's entry is two files. `KEY.mp4` holds every intact frame as MPEG-4 part 2, in runs that each begin with a codec
keyframe. Each block of two runs is stored as its even frames and then its odd frames, so a clip with an even stride
never decodes the other half. `KEY.index` says when each frame is displayed and where its bytes are.

`ingest` writes an entry, and `open_stored` reads one.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol

import av
import numpy as np
from av.video.frame import PictureType
from numpy.typing import ArrayLike
from pydantic import Field
from safetensors.numpy import load_file, save_file

from actorlab.core.paths import StoragePath, cached_copy, checksum, staged_write
from actorlab.core.section import Section, fingerprint
from actorlab.video.frames import FrameNormalizer, YuvPlanes
from actorlab.video.media import Media, UnreadableVideo
from actorlab.video.source import DisplayedFrame, displayed_frames, open_source
from actorlab.video.timeline import Gap, GapCause, Timeline

FORMAT_VERSION = 3
CODEC = "mpeg4"  # at the same quality it is larger, but decodes in about 0.65 of H.264's time
MAX_SIDE = 8190  # the most pixels on a side that the codec can hold
RUN_FRAMES = 16
BLOCK_FRAMES = 2 * RUN_FRAMES

KEY_SEPARATOR = "+"
LAMBDA_PER_QUANTIZER = 118  # FFmpeg's FF_QP2LAMBDA

MAX_CACHED_PIXELS = 270_000_000  # 400 MB: four blocks of 1080p


class StoreSettings(Section):
    """The quality and size at which videos are stored."""

    quantizer: int = Field(
        2, ge=1, le=10, description="The MPEG-4 quantiser. A lower one is closer to the source, but larger and slower."
    )
    max_short_side: int | None = Field(
        None, ge=16, description="Scale down videos whose short side is larger than this. `null` keeps their size."
    )

    def key(self, media: Media, hashes: list[str]) -> str:
        """Return a video's name in the store from its files' hashes: a hash of its content, then one of the format."""
        content = fingerprint(hashes, media.fps, media.start, media.end)
        return f"{content}{KEY_SEPARATOR}{fingerprint(FORMAT_VERSION, self)[:12]}"


def entry_files(entry: StoragePath) -> tuple[StoragePath, StoragePath]:
    """Return the paths of an entry's two files: its frames and its index."""
    return entry.parent / f"{entry.name}.mp4", entry.parent / f"{entry.name}.index"


def is_stored(entry: StoragePath) -> bool:
    """Tell whether both of an entry's files exist."""
    return all(file.exists() for file in entry_files(entry))


def ensure_stored(media: Media, store: Path, settings: StoreSettings) -> Path:
    """Return a video's entry in `store`, ingesting it if it is missing. `prepare` uses the same entries."""
    if not media.path.exists():
        raise UnreadableVideo(media.path, "there is no such file")
    entry = store / settings.key(media, list(map(checksum, media.files())))
    if not is_stored(entry):
        ingest(media, entry, settings)
    return entry


def ingest(media: Media, entry: StoragePath, settings: StoreSettings) -> None:
    """Re-encode a source video as the store entry `entry`. The index is written last, so it marks completion."""
    video, index = entry_files(entry)
    with (
        open_source(media) as (source, first, source_frames),
        staged_write(index) as index_file,
        staged_write(video) as video_file,
    ):
        normalizer = FrameNormalizer(first, source.pixel_aspect, settings.max_short_side, MAX_SIDE)
        numbers: list[int] = []
        frames = _recording_numbers(displayed_frames(media, source, source_frames), numbers)
        _encode(map(normalizer, frames), video_file, normalizer, settings.quantizer)
        timeline = source.timeline().of_frames(numbers)
        StoreIndex(timeline, normalizer.width, normalizer.height, *_find_packets(video_file)).save(index_file)


def _recording_numbers(frames: Iterator[DisplayedFrame], numbers: list[int]) -> Iterator[av.VideoFrame]:
    for displayed in frames:
        numbers.append(displayed.number)
        yield displayed.frame


def _encode(frames: Iterator[av.VideoFrame], path: Path, size: FrameNormalizer, quantizer: int) -> None:
    options = {
        **dict.fromkeys(("qmin", "qmax"), str(quantizer)),
        **dict.fromkeys(("lmin", "lmax"), str(quantizer * LAMBDA_PER_QUANTIZER)),
        # A block whose change is a few faint specks is left as it was, which saves a fifth of the decoding.
        **dict.fromkeys(("luma_elim_threshold", "chroma_elim_threshold"), "-7"),
        "g": str(BLOCK_FRAMES),
        "sc_threshold": str(2**30),  # no extra keyframes at scene cuts
        "flags": "+bitexact",  # the same bytes from every processor
    }
    with av.open(path, "w") as container:
        # The rate is nominal: real times are in the index.
        stream = container.add_stream(CODEC, rate=30, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width, stream.cctx.height = size.width + size.width % 2, size.height + size.height % 2
        stream.cctx.thread_count = 1  # the output depends on the thread count
        for position, frame in enumerate(_in_storage_order(frames)):
            frame.pts = position
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _in_storage_order(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield each block's even frames and then its odd frames, marking the first of each run as a keyframe."""
    while block := list(islice(frames, BLOCK_FRAMES)):
        for run_start in block[:2]:
            run_start.pict_type = PictureType.I
        yield from block[0::2] + block[1::2]


def _find_packets(path: Path) -> tuple[np.ndarray, bytes]:
    """Return the byte offsets of a stored file's packets, and its decoder's extradata."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        spans = np.array([(entry.pos, entry.size) for entry in stream.index_entries])
        offsets = np.append(spans[:, 0], spans[-1].sum())
        assert (np.diff(offsets) == spans[:, 1]).all(), "the reader relies on packets lying end to end"
        return offsets, stream.cctx.extradata or b""


@lru_cache(maxsize=256)
def open_stored(entry: StoragePath, in_order: bool = False) -> StoredVideo:
    """Open a store entry, as a `SequentialVideo` if `in_order` is set.

    Entries are named by their content, so the cache of open ones cannot go stale.
    """
    return SequentialVideo(entry) if in_order else StoredVideo(entry)


class VideoReader(Protocol):
    """Access to a video's frames by time, whether they come from the store or straight from a source."""

    width: int
    height: int

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, YuvPlanes]]:
        """Yield `(i, the frame displayed at seconds[i])` in any order. This is the fast path, which crops use.

        An odd side has one pixel of padding.
        """

    def rgb_frames(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        """Yield whole frames in order, as uint8 RGB of shape (height, width, 3), for detectors and previews."""


class StoredVideo:
    """A `VideoReader` of a store entry. It holds no open file and no decoder, so threads can share it."""

    def __init__(self, entry: StoragePath) -> None:
        self.entry, (self._frames, index) = entry, entry_files(entry)
        with cached_copy(index) as path:
            self._index = StoreIndex.load(path)
        self.timeline, self.width, self.height = self._index.timeline, self._index.width, self._index.height

    def __str__(self) -> str:
        return str(self._frames)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the entry's path, which is all that a loader process needs."""
        return open_stored, (self.entry, isinstance(self, SequentialVideo))

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, YuvPlanes]]:
        """Yield `(i, the frame at seconds[i])` in storage order, decoding each run only as far as is needed."""
        runs, positions = self._locate(seconds)
        indices_at = defaultdict(list)
        for i, position in enumerate(positions.tolist()):
            indices_at[position].append(i)
        spans = [range(run, positions[runs == run].max() + 1) for run in np.unique(runs).tolist()]
        for position, frame in zip(chain(*spans), self._decode(spans), strict=True):
            for i in indices_at[position]:
                yield i, YuvPlanes.of(frame)

    def rgb_frames(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        """Yield the frames at these times, as uint8 RGB of shape (height, width, 3)."""
        import decord  # here, because it loads a second FFmpeg that training never needs

        with cached_copy(self._frames) as path:
            reader = decord.VideoReader(str(path), num_threads=1)  # it keeps the file open
        for position in self._locate(seconds)[1]:
            frame = reader[int(position)].asnumpy()
            reader.seek(0)  # otherwise it keeps decoding ahead
            # At some widths (48, 96, 144) decord hands over each row's padding as a fourth channel.
            rows = frame.reshape(len(frame), -1)[: self.height, : self.width * 3]
            yield np.ascontiguousarray(rows).reshape(self.height, self.width, 3)

    def _locate(self, seconds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return locate_frames(self.timeline.nearest_frame(seconds), len(self.timeline.starts))

    def _decode(self, spans: list[range]) -> Iterator[av.VideoFrame]:
        """Decode these spans of positions, each of which starts at the beginning of a run."""
        decoder = av.CodecContext.create(CODEC, "r")
        assert isinstance(decoder, av.VideoCodecContext)
        decoder.extradata, decoder.thread_count = self._index.decoder_setup, 1
        decoder.options = {"flags": "+bitexact", "ec": "0"}  # concealing errors costs time even where there are none
        with cached_copy(self._frames) as path, path.open("rb", buffering=0) as file:
            for span in spans:
                offsets = self._index.offsets[span.start : span.stop + 1]
                file.seek(offsets[0])
                for size in np.diff(offsets).tolist():
                    file.readinto(packet := av.Packet(size))
                    (frame,) = decoder.decode(packet)
                    yield frame


class SequentialVideo(StoredVideo):
    """A `StoredVideo` for clips that are read in order of time.

    Neighbouring clips share frames, so this process caches the runs that it decoded last.
    """

    def _decode(self, spans: list[range]) -> Iterator[av.VideoFrame]:
        blocks = {one.start // BLOCK_FRAMES for one in spans}
        if len(blocks) * BLOCK_FRAMES * self.width * self.height > MAX_CACHED_PIXELS:
            return super()._decode(spans)
        cached, frames = _cached_runs(self.entry), []
        # Other blocks' runs are freed first, so that their memory is reused while it is in the CPU's cache.
        for run in list(cached):
            if run // BLOCK_FRAMES not in blocks:
                cached.pop(run, None)
        for span in spans:
            if (whole := cached.get(run := span.start)) is None:
                end = run_end(run, len(self.timeline.starts))
                cached[run] = whole = list(super()._decode([range(run, end)]))
            frames += whole[: len(span)]
        return iter(frames)


def clear_frame_cache() -> None:
    """Free the frames that `SequentialVideo` has cached in this process."""
    _cached_runs.cache_clear()


@lru_cache(maxsize=1)
def _cached_runs(entry: StoragePath) -> dict[int, list[av.VideoFrame]]:
    """Return the decoded runs of one video, by position. Asking for another video drops them."""
    return {}


@dataclass(frozen=True)
class StoreIndex:
    """The contents of an entry's `.index` file, which is in the safetensors format."""

    timeline: Timeline
    width: int
    height: int
    offsets: np.ndarray  # where each position's bytes begin, and where the last one's end
    decoder_setup: bytes

    def save(self, path: Path) -> None:
        """Write the index to a file."""
        gaps = [(start, end, list(GapCause).index(cause)) for start, end, cause in self.timeline.gaps]
        arrays = {
            "gaps": np.array(gaps, float).reshape(-1, 3),
            "times": np.append(self.timeline.starts, self.timeline.duration),
            "size": np.array([self.width, self.height]),
            "offsets": self.offsets,
            "decoder_setup": np.frombuffer(self.decoder_setup, np.uint8),
        }
        save_file(arrays, path, metadata={"format_version": str(FORMAT_VERSION)})

    @classmethod
    def load(cls, path: Path) -> StoreIndex:
        """Read an index from a file."""
        arrays = load_file(path)
        gaps = tuple(Gap(start, end, list(GapCause)[int(cause)]) for start, end, cause in arrays["gaps"].tolist())
        timeline = Timeline(arrays["times"][:-1], float(arrays["times"][-1]), gaps)
        width, height = arrays["size"].tolist()
        return cls(timeline, width, height, arrays["offsets"], arrays["decoder_setup"].tobytes())


def locate_frames(frames: np.ndarray, frame_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each frame number, the position in the file of its run's keyframe, and of the frame itself."""
    block = frames // BLOCK_FRAMES * BLOCK_FRAMES
    even_frames = (np.minimum(BLOCK_FRAMES, frame_count - block) + 1) // 2
    run = block + frames % 2 * even_frames
    return run, run + (frames - block) // 2


def run_end(run: int, frame_count: int) -> int:
    """Return the position after the last frame of the run that begins at position `run`."""
    block = run // BLOCK_FRAMES * BLOCK_FRAMES
    frames = min(BLOCK_FRAMES, frame_count - block)
    return block + ((frames + 1) // 2 if run == block else frames)
