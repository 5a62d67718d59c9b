"""How one video lies in the clip store.

`KEY.mp4` holds every sound frame as MPEG-4 part 2, in runs that each begin with a keyframe. Each block of
2 x RUN frames is stored as its even frames and then its odd frames, so a clip with an even stride
never decodes the other half. `KEY.index` says when each frame is shown and where its bytes are.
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
MAX_SIDE = 8190  # that it can hold
RUN_FRAMES = 16
BLOCK_FRAMES = 2 * RUN_FRAMES


def entry_files(entry: StoragePath) -> tuple[StoragePath, StoragePath]:
    """Its frames, and its index."""
    return entry.parent / f"{entry.name}.mp4", entry.parent / f"{entry.name}.index"


def locate_frames(frames: np.ndarray, frame_count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each frame, the position in the file of its run's keyframe, and of the frame itself."""
    block = frames // BLOCK_FRAMES * BLOCK_FRAMES
    even_frames = (np.minimum(BLOCK_FRAMES, frame_count - block) + 1) // 2
    run = block + frames % 2 * even_frames
    return run, run + (frames - block) // 2


def run_end(run: int, frame_count: int) -> int:
    """The position after the last frame of the run that begins at `run`."""
    block = run // BLOCK_FRAMES * BLOCK_FRAMES
    frames = min(BLOCK_FRAMES, frame_count - block)
    return block + ((frames + 1) // 2 if run == block else frames)


@dataclass(frozen=True)
class StoreIndex:
    timeline: Timeline
    width: int
    height: int
    offsets: np.ndarray  # where each position's bytes begin, and where the last one's end
    decoder_setup: bytes

    def save(self, path: Path) -> None:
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
        arrays = load_file(path)
        gaps = tuple(Gap(start, end, list(GapCause)[int(cause)]) for start, end, cause in arrays["gaps"].tolist())
        timeline = Timeline(arrays["times"][:-1], float(arrays["times"][-1]), gaps)
        width, height = arrays["size"].tolist()
        return cls(timeline, width, height, arrays["offsets"], arrays["decoder_setup"].tobytes())


# JOINED: Writing a source video into the clip store.

KEY_SEPARATOR = "+"
LAMBDA_PER_QUANTIZER = 118  # FFmpeg's FF_QP2LAMBDA


class StoreSettings(Section):
    quantizer: int = Field(
        2, ge=1, le=10, description="The MPEG-4 quantiser. A lower one is closer to the source, but larger and slower."
    )
    max_short_side: int | None = Field(
        None, ge=16, description="Scale down videos whose short side is larger than this. `null` keeps their size."
    )

    def key(self, media: Media, hashes: list[str]) -> str:
        """A video's name in the store, given its files' hashes: what it shows, and then how it is stored."""
        content = fingerprint(hashes, media.fps, media.start, media.end)
        return f"{content}{KEY_SEPARATOR}{fingerprint(FORMAT_VERSION, self)[:12]}"


def is_stored(entry: StoragePath) -> bool:
    return all(file.exists() for file in entry_files(entry))


def ingest(media: Media, entry: StoragePath, settings: StoreSettings) -> None:
    """Store the video as `entry`.mp4 and `entry`.index. The index appears last."""
    video, index = entry_files(entry)
    with (
        open_source(media) as (source, first, rest),
        staged_write(index) as index_file,
        staged_write(video) as video_file,
    ):
        upright = FrameNormalizer(first, source.pixel_aspect, settings.max_short_side, MAX_SIDE)
        numbers: list[int] = []
        frames = _noting(displayed_frames(media, source, chain([first], rest)), numbers)
        _encode(map(upright, frames), video_file, upright, settings.quantizer)
        timeline = source.timeline().of_frames(numbers)
        StoreIndex(timeline, upright.width, upright.height, *_find_packets(video_file)).save(index_file)


def ensure_stored(media: Media, store: Path, settings: StoreSettings) -> Path:
    """One video's entry, made now if it is missing. `prepare` shares it."""
    if not media.path.exists():
        raise UnreadableVideo(media.path, "there is no such file")
    entry = store / settings.key(media, list(map(checksum, media.files())))
    if not is_stored(entry):
        ingest(media, entry, settings)
    return entry


def _noting(frames: Iterator[DisplayedFrame], numbers: list[int]) -> Iterator[av.VideoFrame]:
    for shown in frames:
        numbers.append(shown.number)
        yield shown.frame


def _encode(frames: Iterator[av.VideoFrame], path: Path, size: FrameNormalizer, quantizer: int) -> None:
    options = {
        **dict.fromkeys(("qmin", "qmax"), str(quantizer)),
        **dict.fromkeys(("lmin", "lmax"), str(quantizer * LAMBDA_PER_QUANTIZER)),
        # A block whose change is a few faint specks is left as it was, which saves a fifth of the decoding.
        **dict.fromkeys(("luma_elim_threshold", "chroma_elim_threshold"), "-7"),
        "g": str(BLOCK_FRAMES),
        "sc_threshold": str(2**30),  # no keyframes but ours
        "flags": "+bitexact",  # the same bytes from every processor
    }
    with av.open(path, "w") as container:
        # The rate is nominal: real times are in the index.
        stream = container.add_stream(CODEC, rate=30, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width, stream.cctx.height = size.width + size.width % 2, size.height + size.height % 2
        stream.cctx.thread_count = 1  # the output depends on the thread count
        for position, frame in enumerate(_in_runs(frames)):
            frame.pts = position
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _in_runs(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    while block := list(islice(frames, BLOCK_FRAMES)):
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


# JOINED: Reading frames from the clip store, by time.

KEPT_PIXELS = 270_000_000  # 400 MB: four blocks of 1080p


class VideoReader(Protocol):
    """Frames by time, from the store or straight from a source."""

    width: int
    height: int

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, YuvPlanes]]:
        """The fast path: `(i, the frame shown at seconds[i])`, in any order. An odd side has one pixel of padding."""

    def rgb_frames(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        """Whole RGB frames, (height, width, 3), for detectors and previews."""


class StoredVideo:
    """Holds no open file and no decoder, so threads can share it."""

    def __init__(self, entry: StoragePath) -> None:
        self.entry, (self._frames, index) = entry, entry_files(entry)
        with cached_copy(index) as path:
            self._index = StoreIndex.load(path)
        self.timeline, self.width, self.height = self._index.timeline, self._index.width, self._index.height

    def __str__(self) -> str:
        return str(self._frames)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader is sent the address alone."""
        return open_stored, (self.entry, isinstance(self, SequentialVideo))

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, YuvPlanes]]:
        runs, positions = self._locate(seconds)
        askers = defaultdict(list)
        for i, position in enumerate(positions.tolist()):
            askers[position].append(i)
        stretches = [range(run, positions[runs == run].max() + 1) for run in np.unique(runs).tolist()]
        for position, frame in zip(chain(*stretches), self._frames_in(stretches), strict=True):
            for i in askers[position]:
                yield i, YuvPlanes.of(frame)

    def rgb_frames(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        import decord  # here, because it loads a second FFmpeg that training never needs

        with cached_copy(self._frames) as path:
            reader = decord.VideoReader(str(path), num_threads=1)  # it keeps the file open
        for position in self._locate(seconds)[1]:
            picture = reader[int(position)].asnumpy()
            reader.seek(0)  # or it keeps decoding ahead
            # At some widths (48, 96, 144) decord hands over each row's padding as a fourth channel.
            rows = picture.reshape(len(picture), -1)[: self.height, : self.width * 3]
            yield np.ascontiguousarray(rows).reshape(self.height, self.width, 3)

    def _locate(self, seconds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return locate_frames(self.timeline.nearest_frame(seconds), len(self.timeline.starts))

    def _frames_in(self, stretches: list[range]) -> Iterator[av.VideoFrame]:
        """Each stretch of positions begins a run."""
        decoder = av.CodecContext.create(CODEC, "r")
        assert isinstance(decoder, av.VideoCodecContext)
        decoder.extradata, decoder.thread_count = self._index.decoder_setup, 1
        decoder.options = {"flags": "+bitexact", "ec": "0"}  # concealing errors costs time even where there are none
        with cached_copy(self._frames) as path, path.open("rb", buffering=0) as file:
            for stretch in stretches:
                offsets = self._index.offsets[stretch.start : stretch.stop + 1]
                file.seek(offsets[0])
                for size in np.diff(offsets).tolist():
                    file.readinto(packet := av.Packet(size))
                    (frame,) = decoder.decode(packet)
                    yield frame


class SequentialVideo(StoredVideo):
    """For clips that are read in order of time. Neighbours share frames, so this process keeps its latest runs."""

    def _frames_in(self, stretches: list[range]) -> Iterator[av.VideoFrame]:
        blocks = {one.start // BLOCK_FRAMES for one in stretches}
        if len(blocks) * BLOCK_FRAMES * self.width * self.height > KEPT_PIXELS:
            return super()._frames_in(stretches)
        kept, frames = _kept_runs(self.entry), []
        # Those of other blocks go first, so that their memory is used again while it is in the cache.
        for run in list(kept):
            if run // BLOCK_FRAMES not in blocks:
                kept.pop(run, None)
        for stretch in stretches:
            if (whole := kept.get(run := stretch.start)) is None:
                end = run_end(run, len(self.timeline.starts))
                kept[run] = whole = list(super()._frames_in([range(run, end)]))
            frames += whole[: len(stretch)]
        return iter(frames)


@lru_cache(maxsize=256)
def open_stored(entry: StoragePath, in_order: bool = False) -> StoredVideo:
    """Entries are named by their content, so what is cached cannot go stale."""
    return SequentialVideo(entry) if in_order else StoredVideo(entry)


def clear_frame_cache() -> None:
    _kept_runs.cache_clear()


@lru_cache(maxsize=1)
def _kept_runs(entry: StoragePath) -> dict[int, list[av.VideoFrame]]:
    """Of one video at a time."""
    return {}
