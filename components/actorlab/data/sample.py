"""The generated sample: small figures in a park, drawn with integers so that every machine draws the same.

One frame cannot tell walking left, walking right, jumping and standing apart. Stargazing is standing
at night, and only the sky, which no figure's crop reaches, says that it is night. Keeping company
depends on a neighbour, and waving is rare.
"""

import random
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import pandas as pd

from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.tables import BOX, KEYFRAME

MOTION_CLASSES = ("walk left", "walk right", "jump", "stand")
CLASSES = (*MOTION_CLASSES, "stargaze", "keep company", "wave")
WIDTH, HEIGHT, SKY = 160, 120, 24
FIGURE_WIDTH, FIGURE_HEIGHT = 12, 24
FPS, SECONDS = 10, 6
JUMP_HEIGHTS = (0, 3, 5, 6, 5, 3)

Colour = tuple[int, ...]  # red, green, blue


@dataclass
class Figure:
    """A drawn person, with a position in pixels and a current action."""

    x: int
    y: int
    shirt: Colour
    motion: str = "stand"
    waving: bool = False
    phase: int = 0

    def step(self) -> None:
        """Advance by one frame."""
        self.x += {"walk left": -1, "walk right": 1}.get(self.motion, 0)
        self.phase += 1

    @property
    def top(self) -> int:
        """The figure's top edge, which rises while it jumps."""
        return self.y - (JUMP_HEIGHTS[self.phase % len(JUMP_HEIGHTS)] if self.motion == "jump" else 0)

    @property
    def box(self) -> tuple[float, ...]:
        """The figure's box, in fractions of the picture."""
        right, bottom = self.x + FIGURE_WIDTH, self.top + FIGURE_HEIGHT
        return self.x / WIDTH, self.top / HEIGHT, right / WIDTH, bottom / HEIGHT


def generate_sample(folder: Path, train_videos: int = 96, test_videos: int = 24) -> None:
    """Write the sample dataset, with its videos, to `folder`."""
    rng = random.Random(0)
    videos, keyframes, boxes = [], [], []
    for split, count in (("train", train_videos), ("test", test_videos)):
        for number in range(count):
            name = f"{split}-{number:02}"
            path = f"videos/{name}.mkv"
            frames, people = _generate_video(rng)
            write_lossless_video(frames, folder / path)
            videos.append((name, path, WIDTH, HEIGHT, f"{split}-park-{number // 2}", split, CLASSES))
            keyframes += [(name, second + 0.5) for second in range(SECONDS)]
            boxes += [(name, *person) for person in people]
    manifest = Manifest(sources=("sample",), classes=dict.fromkeys(CLASSES), multi_label=True)
    Dataset(
        manifest,
        pd.DataFrame(videos, columns=["video", "path", "width", "height", "group", "split", "labelled"]),
        pd.DataFrame(keyframes, columns=KEYFRAME),
        pd.DataFrame(boxes, columns=[*KEYFRAME, *BOX, "track", "actions"]),
    ).save(folder)


def _generate_video(rng: random.Random) -> tuple[list[np.ndarray], list[tuple[object, ...]]]:
    """Return one video's frames and boxes. Actions change each second, whose middle frame is the keyframe."""
    ground, groups = draw_ground(rng), _create_groups(rng)
    figures = sorted((figure for group in groups for figure in group), key=lambda figure: figure.y)
    frames, people = [], []
    for second in range(SECONDS):
        night = rng.randrange(2) == 0
        ground[:SKY] = (15, 15, 60) if night else (150, 200, 250)
        for group in groups:
            _choose_actions(group, rng)
        for tick in range(FPS):
            frames.append(draw_figures(ground, figures))
            if tick == FPS // 2:
                people += [
                    (second + 0.5, *figure.box, track, _actions(figure, figures, night))
                    for track, figure in enumerate(figures)
                ]
            for figure in figures:
                figure.step()
    return frames, people


def draw_ground(rng: random.Random) -> np.ndarray:
    """Draw a background of grass as a uint8 array (HEIGHT, WIDTH, 3)."""
    grass = random_colour(rng, 50, 90)
    tiles = [[[shade + rng.randrange(16) for shade in grass] for _ in range(WIDTH // 8)] for _ in range(HEIGHT // 8)]
    return np.array(tiles, np.uint8).repeat(8, axis=0).repeat(8, axis=1)


def _create_groups(rng: random.Random) -> list[list[Figure]]:
    """Create single people, and overlapping pairs who move together."""
    groups = []
    for _ in range(rng.randint(3, 4)):
        x, y = rng.randint(12, WIDTH - 36), rng.randint(SKY + 14, HEIGHT - FIGURE_HEIGHT - 4)
        group = [Figure(x, y, random_colour(rng, 120, 256))]
        if rng.randrange(3) == 0:
            group.append(Figure(x + rng.randint(6, 9), y + rng.randint(-3, 3), random_colour(rng, 120, 256)))
        groups.append(group)
    return groups


def _choose_actions(group: list[Figure], rng: random.Random) -> None:
    blocked = {"walk left": group[0].x < FPS, "walk right": group[-1].x + FIGURE_WIDTH + FPS > WIDTH}
    motion = rng.choice([motion for motion in MOTION_CLASSES if not blocked.get(motion)])
    phase = rng.randrange(len(JUMP_HEIGHTS))
    for figure in group:
        figure.motion, figure.phase, figure.waving = motion, phase, rng.randrange(25) == 0


def _actions(figure: Figure, everyone: list[Figure], night: bool) -> list[str]:
    near = sum(abs(other.x - figure.x) < FIGURE_WIDTH and abs(other.top - figure.top) < 16 for other in everyone)
    extras = {"stargaze": night and figure.motion == "stand", "keep company": near > 1, "wave": figure.waving}
    return [figure.motion, *(name for name, applies in extras.items() if applies)]


def draw_figures(ground: np.ndarray, figures: list[Figure]) -> np.ndarray:
    """Draw the figures, in order, on a copy of the background (HEIGHT, WIDTH, 3)."""
    picture = ground.copy()
    for figure in figures:
        body = picture[figure.top : figure.top + FIGURE_HEIGHT, figure.x : figure.x + FIGURE_WIDTH]
        body[:6, 3:9] = (240, 200, 160)
        body[6:16, 2:10] = figure.shirt
        body[16:, 2:5] = body[16:, 7:10] = (10, 10, 20)
        arms = np.s_[:8] if figure.waving else np.s_[7:14]
        body[arms, :2] = body[arms, 10:] = (255, 255, 255)
    return picture


def random_colour(rng: random.Random, low: int, high: int) -> Colour:
    """Draw a colour whose channels are each in `range(low, high)`."""
    return tuple(rng.randrange(low, high) for _ in range(3))


def write_lossless_video(frames: list[np.ndarray], path: Path) -> None:
    """Encode RGB frames (HEIGHT, WIDTH, 3) reproducibly: with no colour conversion, version string or random id."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream("ffv1", rate=FPS, options={"flags": "+bitexact"})
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width, stream.cctx.height = WIDTH, HEIGHT
        stream.cctx.pix_fmt, stream.cctx.thread_count = "bgr0", 1
        for picture in frames:
            frame = av.VideoFrame(WIDTH, HEIGHT, "bgr0")
            frame.planes[0].update(np.pad(picture[..., ::-1], ((0, 0), (0, 0), (0, 1))).tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
