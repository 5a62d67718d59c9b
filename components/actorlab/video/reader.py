"""Reading frames from the clip store, by time."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, Protocol

import av
import numpy as np
from numpy.typing import ArrayLike

from actorlab.core.places import Place, on_disk
from actorlab.video import layout
from actorlab.video.pictures import Planes

KEPT_PIXELS = 270_000_000  # 400 MB: four blocks of 1080p


class Video(Protocol):
    """Frames by time, from the store or straight from a source."""

    width: int
    height: int

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, Planes]]:
        """The fast path: `(i, the frame shown at seconds[i])`, in any order. An odd side has one pixel of padding."""

    def pictures(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        """Whole RGB frames, (height, width, 3), for detectors and previews."""


class StoredVideo:
    """Holds no open file and no decoder, so threads can share it."""

    def __init__(self, entry: Place) -> None:
        self.entry, (self._frames, index) = entry, layout.files_of(entry)
        with on_disk(index) as path:
            self._index = layout.Index.load(path)
        self.timeline, self.width, self.height = self._index.timeline, self._index.width, self._index.height

    def __str__(self) -> str:
        return str(self._frames)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader is sent the address alone."""
        return open_stored, (self.entry, isinstance(self, OrderedVideo))

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, Planes]]:
        runs, positions = self._locate(seconds)
        askers = defaultdict(list)
        for i, position in enumerate(positions.tolist()):
            askers[position].append(i)
        stretches = [range(run, positions[runs == run].max() + 1) for run in np.unique(runs).tolist()]
        for position, frame in zip(chain(*stretches), self._frames_in(stretches), strict=True):
            for i in askers[position]:
                yield i, Planes.of(frame)

    def pictures(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        import decord  # here, because it loads a second FFmpeg that training never needs

        with on_disk(self._frames) as path:
            reader = decord.VideoReader(str(path), num_threads=1)  # it keeps the file open
        for position in self._locate(seconds)[1]:
            picture = reader[int(position)].asnumpy()
            reader.seek(0)  # or it keeps decoding ahead
            # At some widths (48, 96, 144) decord hands over each row's padding as a fourth channel.
            rows = picture.reshape(len(picture), -1)[: self.height, : self.width * 3]
            yield np.ascontiguousarray(rows).reshape(self.height, self.width, 3)

    def _locate(self, seconds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        return layout.locate(self.timeline.nearest_frame(seconds), len(self.timeline.starts))

    def _frames_in(self, stretches: list[range]) -> Iterator[av.VideoFrame]:
        """Each stretch of positions begins a run."""
        decoder = av.CodecContext.create(layout.CODEC, "r")
        assert isinstance(decoder, av.VideoCodecContext)
        decoder.extradata, decoder.thread_count = self._index.decoder_setup, 1
        decoder.options = {"flags": "+bitexact", "ec": "0"}  # concealing errors costs time even where there are none
        with on_disk(self._frames) as path, path.open("rb", buffering=0) as file:
            for stretch in stretches:
                offsets = self._index.offsets[stretch.start : stretch.stop + 1]
                file.seek(offsets[0])
                for size in np.diff(offsets).tolist():
                    file.readinto(packet := av.Packet(size))
                    (frame,) = decoder.decode(packet)
                    yield frame


class OrderedVideo(StoredVideo):
    """For clips that are read in order of time. Neighbours share frames, so this process keeps its latest runs."""

    def _frames_in(self, stretches: list[range]) -> Iterator[av.VideoFrame]:
        blocks = {one.start // layout.BLOCK for one in stretches}
        if len(blocks) * layout.BLOCK * self.width * self.height > KEPT_PIXELS:
            return super()._frames_in(stretches)
        kept, frames = _kept_runs(self.entry), []
        # Those of other blocks go first, so that their memory is used again while it is in the cache.
        for run in list(kept):
            if run // layout.BLOCK not in blocks:
                kept.pop(run, None)
        for stretch in stretches:
            if (whole := kept.get(run := stretch.start)) is None:
                end = layout.run_end(run, len(self.timeline.starts))
                kept[run] = whole = list(super()._frames_in([range(run, end)]))
            frames += whole[: len(stretch)]
        return iter(frames)


@lru_cache(maxsize=256)
def open_stored(entry: Place, in_order: bool = False) -> StoredVideo:
    """Entries are named by their content, so what is cached cannot go stale."""
    return OrderedVideo(entry) if in_order else StoredVideo(entry)


def forget_kept_frames() -> None:
    _kept_runs.cache_clear()


@lru_cache(maxsize=1)
def _kept_runs(entry: Place) -> dict[int, list[av.VideoFrame]]:
    """Of one video at a time."""
    return {}
