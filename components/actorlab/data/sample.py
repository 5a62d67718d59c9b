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

Colour = tuple[int, ...]


@dataclass
class Figure:
    x: int
    y: int
    shirt: Colour
    motion: str = "stand"
    waving: bool = False
    phase: int = 0

    def step(self) -> None:
        self.x += {"walk left": -1, "walk right": 1}.get(self.motion, 0)
        self.phase += 1

    @property
    def top(self) -> int:
        return self.y - (JUMP_HEIGHTS[self.phase % len(JUMP_HEIGHTS)] if self.motion == "jump" else 0)

    @property
    def box(self) -> tuple[float, ...]:
        right, bottom = self.x + FIGURE_WIDTH, self.top + FIGURE_HEIGHT
        return self.x / WIDTH, self.top / HEIGHT, right / WIDTH, bottom / HEIGHT


def generate_sample(folder: Path, train_videos: int = 96, test_videos: int = 24) -> None:
    rng = random.Random(0)
    videos, keyframes, boxes = [], [], []
    for split, count in (("train", train_videos), ("test", test_videos)):
        for number in range(count):
            name = f"{split}-{number:02}"
            path = f"videos/{name}.mkv"
            frames, people = _film(rng)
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


def _film(rng: random.Random) -> tuple[list[np.ndarray], list[tuple[object, ...]]]:
    """One video and its labels. Each second, the figures choose what to do; its middle is the keyframe."""
    ground, parties = draw_ground(rng), _parties(rng)
    figures = sorted((figure for party in parties for figure in party), key=lambda figure: figure.y)
    frames, people = [], []
    for second in range(SECONDS):
        night = rng.randrange(2) == 0
        ground[:SKY] = (15, 15, 60) if night else (150, 200, 250)
        for party in parties:
            _choose_actions(party, rng)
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
    grass = random_colour(rng, 50, 90)
    tiles = [[[shade + rng.randrange(16) for shade in grass] for _ in range(WIDTH // 8)] for _ in range(HEIGHT // 8)]
    return np.array(tiles, np.uint8).repeat(8, axis=0).repeat(8, axis=1)


def _parties(rng: random.Random) -> list[list[Figure]]:
    """People alone, and overlapping pairs who move as one."""
    parties = []
    for _ in range(rng.randint(3, 4)):
        x, y = rng.randint(12, WIDTH - 36), rng.randint(SKY + 14, HEIGHT - FIGURE_HEIGHT - 4)
        party = [Figure(x, y, random_colour(rng, 120, 256))]
        if rng.randrange(3) == 0:
            party.append(Figure(x + rng.randint(6, 9), y + rng.randint(-3, 3), random_colour(rng, 120, 256)))
        parties.append(party)
    return parties


def _choose_actions(party: list[Figure], rng: random.Random) -> None:
    barred = {"walk left": party[0].x < FPS, "walk right": party[-1].x + FIGURE_WIDTH + FPS > WIDTH}
    motion = rng.choice([motion for motion in MOTION_CLASSES if not barred.get(motion)])
    phase = rng.randrange(len(JUMP_HEIGHTS))
    for figure in party:
        figure.motion, figure.phase, figure.waving = motion, phase, rng.randrange(25) == 0


def _actions(figure: Figure, everyone: list[Figure], night: bool) -> list[str]:
    near = sum(abs(other.x - figure.x) < FIGURE_WIDTH and abs(other.top - figure.top) < 16 for other in everyone)
    extras = {"stargaze": night and figure.motion == "stand", "keep company": near > 1, "wave": figure.waving}
    return [figure.motion, *(name for name, holds in extras.items() if holds)]


def draw_figures(ground: np.ndarray, figures: list[Figure]) -> np.ndarray:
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
    return tuple(rng.randrange(low, high) for _ in range(3))


def write_lossless_video(frames: list[np.ndarray], path: Path) -> None:
    """Lossless, with no colour conversion, version string or random id."""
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
