"""The pickles of JHMDB, UCF101-24 and MultiSports: a tube of boxes for each action, by frame number."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, ValidationError

from actorlab.components.data.dataset import BOX, Dataset, Manifest
from actorlab.components.data.safe_pickle import load_pickle
from actorlab.components.data.video_files import find_videos
from actorlab.components.errors import Problem, UserError, refuse_if_any
from actorlab.components.video.survey import survey
from actorlab.components.video.timeline import Timeline

log = logging.getLogger(__name__)


def _as_tube(rows: Any) -> np.ndarray:
    tube = np.asarray(rows, float)
    if tube.ndim != 2 or tube.shape[1] != 5:
        raise ValueError(f"a tube has rows of frame, x1, y1, x2, y2, not the shape {tube.shape}")
    return tube


class _Pickle(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    labels: list[str]
    gttubes: dict[str, dict[int, list[Annotated[np.ndarray, BeforeValidator(_as_tube)]]]]
    nframes: dict[str, PositiveInt]
    resolution: dict[str, tuple[PositiveInt, PositiveInt]]  # height, width
    train_videos: list[list[str]] = []
    test_videos: list[list[str]] = []


def read_tubes(source: Path, video_folder: Path, split: int) -> Dataset:
    """Every frame is a keyframe. Paths are those of the files under `video_folder`."""
    content = _parse(source)
    listed = _listed_videos(content, source, split)
    names = list(dict.fromkeys(name for name, _ in listed))
    refuse_if_any(_contradictions(content, source, names), f"{source} contradicts itself.")
    paths = find_videos(names, video_folder)
    timelines, problems = survey(paths)
    refuse_if_any([*problems, *_too_short(content, timelines, paths)], "Some videos do not fit their labels.")

    videos = pd.DataFrame(
        [
            (name, str(paths[name]), *content.resolution[name][::-1], None, side, content.labels)
            for name, side in listed
        ],
        columns=["video", "path", "width", "height", "group", "split", "labelled"],
    )
    keyframes = pd.DataFrame(
        [(name, seconds) for name in names for seconds in timelines[name].starts[: content.nframes[name]]],
        columns=["video", "seconds"],
    )
    boxes = pd.DataFrame(
        [row for name in names for row in _boxes(content, name, timelines[name])],
        columns=["video", "seconds", *BOX, "track", "actions"],
    )
    classes = {name: number for number, name in enumerate(content.labels)}
    return Dataset(Manifest(source="tubes", classes=dict(classes), multi_label=False), videos, keyframes, boxes)


def _parse(source: Path) -> _Pickle:
    try:
        return _Pickle.model_validate(load_pickle(source))
    except ValidationError as error:
        faults = [f"  {'/'.join(map(str, fault['loc'])) or 'top level'}: {fault['msg']}" for fault in error.errors()]
        raise UserError("\n".join([f"{source} is not a pickle of tubes:", *faults])) from error


def _listed_videos(content: _Pickle, source: Path, split: int) -> list[tuple[str, str | None]]:
    """(video, its side of the split)."""
    sides = {"train": content.train_videos, "test": content.test_videos}
    available = max(1, *map(len, sides.values()))
    if not 1 <= split <= available:
        raise UserError(f"{source} has splits 1 to {available}, so --split cannot be {split}.")
    listed = [(name, side) for side, lists in sides.items() if len(lists) >= split for name in lists[split - 1]]
    if not listed:
        return [(name, None) for name in sorted(content.gttubes)]
    if unlisted := content.gttubes.keys() - {name for name, _ in listed}:
        log.warning("Left out %d videos that are on neither side of split %d.", len(unlisted), split)
    return sorted(set(listed))


def _contradictions(content: _Pickle, source: Path, names: list[str]) -> Iterator[Problem]:
    def problem(found: str, cause: str, fix: str) -> Problem:
        return Problem(str(source), None, found, cause, fix)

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
            for tube in tubes:
                if len(strays := np.setdiff1d(tube[:, 0], np.arange(content.nframes[name]) + 1)):
                    found = f"{name}, frame {strays[0]:g} of {content.nframes[name]}"
                    yield problem(found, "A box is on no frame of its video", "count frames from 1 to `nframes`.")


def _too_short(content: _Pickle, timelines: dict[str, Timeline], paths: dict[str, Path]) -> Iterator[Problem]:
    """Frame dumps often end in a repeated frame, so `nframes` may overshoot by one that has no box."""
    for name, timeline in timelines.items():
        tubes = [tube for tubes in content.gttubes[name].values() for tube in tubes]
        needed = max([content.nframes[name] - 1, *(int(tube[:, 0].max(initial=0)) for tube in tubes)])
        if needed > len(timeline.starts):
            found = f"{len(timeline.starts)} frames, but {content.nframes[name]} are labelled"
            fix = "use the video that was labelled, whole and at its own frame rate."
            yield Problem(str(paths[name]), None, found, "A video is shorter than its labels", fix)


def _boxes(content: _Pickle, name: str, timeline: Timeline) -> Iterator[tuple[Any, ...]]:
    height, width = content.resolution[name]
    tubes = [(content.labels[class_id], tube) for class_id, tubes in content.gttubes[name].items() for tube in tubes]
    for track, (action, tube) in enumerate(tubes):
        seconds = timeline.starts[tube[:, 0].astype(int) - 1]
        corners = tube[:, 1:] / [width, height, width, height]
        for row in np.column_stack([seconds, corners]).tolist():
            yield name, *row, track, [action]
