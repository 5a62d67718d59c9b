"""The pickles of JHMDB, UCF101-24 and MultiSports: a tube of boxes for each action, by frame number."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.importing.labels import ParsedLabels, every_frame
from actorlab.data.importing.roles import LabelOptions, people_only
from actorlab.data.importing.video_index import VideoIndex
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.documents import load_pickle, parse_objects
from actorlab.data.tables import BOX, gather_names

log = logging.getLogger(__name__)


def _as_tube(rows: Any) -> np.ndarray:
    tube = np.asarray(rows)
    if tube.ndim != 2 or tube.shape[1] != 5 or tube.dtype.kind not in "fiu":
        raise ValueError(f"a tube has rows of numbers: frame, x1, y1, x2, y2, not the shape {tube.shape}")
    return tube.astype(float)


class TubeAnnotations(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    labels: list[str]
    gttubes: dict[str, dict[int, list[Annotated[np.ndarray, BeforeValidator(_as_tube)]]]]
    nframes: dict[str, PositiveInt]
    resolution: dict[str, tuple[PositiveInt, PositiveInt]]  # height, width
    train_videos: list[list[str]] = []
    test_videos: list[list[str]] = []

    def boxes(self, videos: list[str]) -> pd.DataFrame:
        """Columns: video, frame (from 1), the corners in pixels, class and track."""
        names, parts = [], [np.empty((0, 7))]
        for video in videos:
            tubes = [(number, tube) for number, tubes in self.gttubes[video].items() for tube in tubes]
            for track, (number, tube) in enumerate(tubes):
                parts.append(np.column_stack([tube, np.full((len(tube), 2), [number, track])]))
                names += [video] * len(tube)
        table = pd.DataFrame(np.concatenate(parts), columns=["frame", *BOX, "class", "track"])
        return table.astype({"frame": int, "class": int, "track": int}).assign(video=pd.Series(names, dtype=str))


def load_tubes(source: Path, split: int) -> tuple[TubeAnnotations, dict[str, str | None]]:
    """The pickle, and each video's side of the split."""
    content = parse_objects(load_pickle(source), TubeAnnotations, source, "a pickle of tubes")
    sides = {"train": content.train_videos, "test": content.test_videos}
    available = max(1, *map(len, sides.values()))
    if not 1 <= split <= available:
        raise UserError(f"{source} has splits 1 to {available}, so --split cannot be {split}.")
    listed = {(name, side) for side, lists in sides.items() if len(lists) >= split for name in lists[split - 1]}
    side_of: dict[str, str | None] = dict(sorted(listed)) or dict.fromkeys(sorted(content.gttubes))
    in_both = [name for name, side in listed if side_of[name] != side]
    raise_if_problems(_contradictions(content, source, list(side_of), in_both), f"{source} contradicts itself.")
    return content, side_of


def read(files: LabelFiles, video_index: VideoIndex, asked: LabelOptions, split: int = 1) -> ParsedLabels:
    source, *others = files.having(".pkl", ".pickle")
    if others:
        raise UserError(f"{files.source} holds several pickles, each with its own splits. Import them one at a time.")
    content, side_of = load_tubes(source, split)
    if unlisted := content.gttubes.keys() - side_of:
        log.warning("Left out %d videos that are on neither side of split %d.", len(unlisted), split)
    video_index.open_by_frame(side_of)
    boxes = content.boxes(list(side_of))
    actions = gather_names(np.arange(len(boxes)), boxes["class"].to_numpy(), content.labels, np.zeros(len(boxes), bool))
    labels = ParsedLabels(
        boxes.assign(frame=boxes.frame - 1, actions=actions, place="frame " + boxes.frame.astype(str)),
        keyframes=every_frame(content.nframes, video_index),
        classes={name: number for number, name in enumerate(content.labels)},
        exclusive=True,
        sizes={name: (width, height) for name, (height, width) in content.resolution.items()},
        splits={name: side for name, side in side_of.items() if side},
        problems=list(video_index.wrong_lengths(content.nframes, whole=True)),
        first_frame=1,
        if_not_corners="Write each tube's rows as frame, x1, y1, x2, y2.",
    )
    return people_only(labels, asked, source)


def _contradictions(content: TubeAnnotations, source: Path, names: list[str], in_both: list[str]) -> Iterator[Problem]:
    def problem(found: str, cause: str, fix: str) -> Problem:
        return Problem(str(source), None, found, cause, fix)

    for name in in_both:
        yield problem(name, "A video is in two splits", "take it out of `train_videos` or `test_videos`.")
    for label in {label for label in content.labels if content.labels.count(label) > 1}:
        yield problem(label, "Two classes have one name", "rename one in `labels`.")
    for name in names:
        if lacking := [key for key in ("gttubes", "nframes", "resolution") if name not in getattr(content, key)]:
            fix = "add it there, or take it out of the split."
            yield problem(f"{name} is not in {', '.join(lacking)}", "A listed video is not described", fix)
            continue
        for class_id, tubes in content.gttubes[name].items():
            if not 0 <= class_id < len(content.labels):
                yield problem(f"{name}, class {class_id}", "Unknown class id", "ids index `labels`, from 0.")
            for frames in (tube[:, 0] for tube in tubes):
                if len(strays := frames[~((frames >= 1) & (frames <= content.nframes[name]) & (frames % 1 == 0))]):
                    found = f"{name}, frame {strays[0]:g} of {content.nframes[name]}"
                    yield problem(found, "A box is on no frame of its video", "count frames from 1 to `nframes`.")
