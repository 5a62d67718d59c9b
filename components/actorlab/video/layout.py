"""How one video lies in the clip store.

`KEY.mp4` holds every sound frame as MPEG-4 part 2, in runs that each begin with a keyframe. Each block of
2 x RUN frames is stored as its even frames and then its odd frames, so a clip with an even stride
never decodes the other half. `KEY.index` says when each frame is shown and where its bytes are.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from actorlab.core.places import Place
from actorlab.video.timeline import Gap, GapCause, Timeline

FORMAT_VERSION = 3
CODEC = "mpeg4"  # at the same quality it is larger, but decodes in about 0.65 of H.264's time
LARGEST_SIDE = 8190  # that it can hold
RUN = 16
BLOCK = 2 * RUN


def files_of(entry: Place) -> tuple[Place, Place]:
    """Its frames, and its index."""
    return entry.parent / f"{entry.name}.mp4", entry.parent / f"{entry.name}.index"


def locate(frames: np.ndarray, frame_count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each frame, the position in the file of its run's keyframe, and of the frame itself."""
    block = frames // BLOCK * BLOCK
    even_frames = (np.minimum(BLOCK, frame_count - block) + 1) // 2
    run = block + frames % 2 * even_frames
    return run, run + (frames - block) // 2


def run_end(run: int, frame_count: int) -> int:
    """The position after the last frame of the run that begins at `run`."""
    block = run // BLOCK * BLOCK
    frames = min(BLOCK, frame_count - block)
    return block + ((frames + 1) // 2 if run == block else frames)


@dataclass(frozen=True)
class Index:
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
    def load(cls, path: Path) -> Index:
        arrays = load_file(path)
        gaps = tuple(Gap(start, end, list(GapCause)[int(cause)]) for start, end, cause in arrays["gaps"].tolist())
        timeline = Timeline(arrays["times"][:-1], float(arrays["times"][-1]), gaps)
        width, height = arrays["size"].tolist()
        return cls(timeline, width, height, arrays["offsets"], arrays["decoder_setup"].tobytes())
