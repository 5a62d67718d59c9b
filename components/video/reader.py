"""Reading frames from the clip store, by time."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Protocol

import av
import numpy as np
from numpy.typing import ArrayLike

from actorlab.components.places import Place, on_disk
from actorlab.components.video import layout
from actorlab.components.video.pictures import Planes


class Video(Protocol):
    """Frames by time, from the store or straight from a source."""

    width: int
    height: int

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, Planes]]:
        """The fast path: `(i, the frame shown at seconds[i])`, in any order. An odd side has one pixel of padding."""

    def pictures(self, seconds: ArrayLike) -> Iterator[np.ndarray]:
        """Whole RGB frames, (height, width, 3), for detectors and previews."""


class StoredVideo:
    """Holds no open file and no decoder, so it is safe across threads and forks."""

    def __init__(self, entry: Place) -> None:
        self._frames, index = layout.files_of(entry)
        with on_disk(index) as path:
            self._index = layout.Index.load(path)
        self.timeline, self.width, self.height = self._index.timeline, self._index.width, self._index.height

    def planes(self, seconds: ArrayLike) -> Iterator[tuple[int, Planes]]:
        runs, positions = self._locate(seconds)
        decoder = av.CodecContext.create("h264", "r")
        decoder.extradata, decoder.thread_count = self._index.decoder_setup, 1
        offsets = self._index.offsets
        with on_disk(self._frames) as path, path.open("rb") as file:
            for run in np.unique(runs):
                file.seek(offsets[run])
                for position in range(run, positions[runs == run].max() + 1):
                    packet = av.Packet(int(offsets[position + 1] - offsets[position]))
                    file.readinto(packet)
                    (frame,) = decoder.decode(packet)
                    for i in np.flatnonzero(positions == position):
                        yield int(i), Planes.of(frame)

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
        return layout.locate(self.timeline.frame_at(seconds), len(self.timeline.starts))


@lru_cache(maxsize=256)
def open_stored(entry: Place) -> StoredVideo:
    """Entries are named by their content, so a cached index cannot go stale."""
    return StoredVideo(entry)
