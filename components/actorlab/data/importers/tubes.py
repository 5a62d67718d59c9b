"""Imports the pickles of JHMDB, UCF101-24 and MultiSports, which have a tube of boxes for each action."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.importing.labels import ParsedLabels, every_frame
from actorlab.data.importing.roles import LabelOptions, keep_people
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
    """The contents of a pickle. `gttubes[video][class id]` lists arrays (frames, 5) of frame, x1, y1, x2, y2."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    labels: list[str]
    gttubes: dict[str, dict[int, list[Annotated[np.ndarray, BeforeValidator(_as_tube)]]]]
    nframes: dict[str, PositiveInt]
    resolution: dict[str, tuple[PositiveInt, PositiveInt]]  # height, width
    train_videos: list[list[str]] = []
    test_videos: list[list[str]] = []

    def boxes(self, videos: list[str]) -> pd.DataFrame:
        """Return these videos' boxes as `video`, `frame` (from 1), corners in pixels, `class` and `track`."""
        names, parts = [], [np.empty((0, 7))]
        for video in videos:
            tubes = [(number, tube) for number, tubes in self.gttubes[video].items() for tube in tubes]
            for track, (number, tube) in enumerate(tubes):
                parts.append(np.column_stack([tube, np.full((len(tube), 2), [number, track])]))
                names += [video] * len(tube)
        table = pd.DataFrame(np.concatenate(parts), columns=["frame", *BOX, "class", "track"])
        return table.astype({"frame": int, "class": int, "track": int}).assign(video=pd.Series(names, dtype=str))


def read(files: LabelFiles, video_index: VideoIndex, options: LabelOptions, split: int = 1) -> ParsedLabels:
    """Read a pickle, keeping the videos of one of its splits, which count from 1."""
    source, *others = files.find(".pkl", ".pickle")
    if others:
        raise UserError(f"{files.source} holds several pickles, each with its own splits. Import them one at a time.")
    content, split_of = load_tubes(source, split)
    if unlisted := content.gttubes.keys() - split_of:
        log.warning(
            "Left out %d videos that are in neither the training nor the test list of split %d.", len(unlisted), split
        )
    video_index.open_by_frame(split_of)
    boxes = content.boxes(list(split_of))
    actions = gather_names(np.arange(len(boxes)), boxes["class"].to_numpy(), content.labels, np.zeros(len(boxes), bool))
    labels = ParsedLabels(
        boxes.assign(frame=boxes.frame - 1, actions=actions, place="frame " + boxes.frame.astype(str)),
        keyframes=every_frame(content.nframes, video_index),
        classes={name: number for number, name in enumerate(content.labels)},
        exclusive=True,
        sizes={name: (width, height) for name, (height, width) in content.resolution.items()},
        splits={name: part for name, part in split_of.items() if part},
        problems=list(video_index.length_problems(content.nframes, whole=True)),
        first_frame=1,
        not_corners_advice="Write each tube's rows as frame, x1, y1, x2, y2.",
    )
    return keep_people(labels, options, source)


def load_tubes(source: Path, split: int) -> tuple[TubeAnnotations, dict[str, str | None]]:
    """Read and check a pickle. Return it, and whether each video is train or test in the split with this number."""
    content = parse_objects(load_pickle(source), TubeAnnotations, source, "a pickle of tubes")
    parts = {"train": content.train_videos, "test": content.test_videos}
    available = max(1, *map(len, parts.values()))
    if not 1 <= split <= available:
        raise UserError(f"{source} has splits 1 to {available}, so --split cannot be {split}.")
    listed = {(name, part) for part, lists in parts.items() if len(lists) >= split for name in lists[split - 1]}
    split_of: dict[str, str | None] = dict(sorted(listed)) or dict.fromkeys(sorted(content.gttubes))
    in_both = [name for name, part in listed if split_of[name] != part]
    raise_if_problems(_contradictions(content, source, list(split_of), in_both), f"{source} contradicts itself.")
    return content, split_of


def _contradictions(content: TubeAnnotations, source: Path, names: list[str], in_both: list[str]) -> Iterator[Problem]:
    def problem(found: str, cause: str, fix: str) -> Problem:
        return Problem(str(source), None, found, cause, fix)

    for name in in_both:
        yield problem(name, "A video is in two splits", "take it out of `train_videos` or `test_videos`.")
    for label in {label for label in content.labels if content.labels.count(label) > 1}:
        yield problem(label, "Two classes have one name", "rename one in `labels`.")
    for name in names:
        if missing := [key for key in ("gttubes", "nframes", "resolution") if name not in getattr(content, key)]:
            fix = "add it there, or take it out of the split."
            yield problem(f"{name} is not in {', '.join(missing)}", "A listed video is not described", fix)
            continue
        for class_id, tubes in content.gttubes[name].items():
            if not 0 <= class_id < len(content.labels):
                yield problem(
                    f"{name}, class {class_id}", "Unknown class id", "use positions in `labels` as ids, from 0."
                )
            for frames in (tube[:, 0] for tube in tubes):
                if len(bad_frames := frames[~((frames >= 1) & (frames <= content.nframes[name]) & (frames % 1 == 0))]):
                    found = f"{name}, frame {bad_frames[0]:g} of {content.nframes[name]}"
                    yield problem(found, "A box's frame is not in its video", "count frames from 1 to `nframes`.")
