"""Many videos into one folder of files. Each video is written apart first, so a bad one costs only itself."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.components.atomic import replacing
from actorlab.components.data.exporters.ava import class_ids, write_label_map
from actorlab.components.errors import UserError
from actorlab.components.inference.moments import COLUMNS
from actorlab.components.inference.predictor import Predictor, name_for_rules
from actorlab.components.inference.segments import SEGMENT_COLUMNS
from actorlab.components.inference.writers import tables
from actorlab.components.inference.writers.cvat import cvat
from actorlab.components.inference.writers.rendering import rendering
from actorlab.components.video.ingest import stored_entry
from actorlab.components.video.media import Media, UnreadableVideo

PREDICTIONS, SEGMENTS, AVA, LABEL_MAP = "predictions.csv", "segments.csv", "ava.csv", "labels.pbtxt"
RENDERED, CVAT = "rendered/{}.mp4", "cvat/{}.xml"


@dataclass(frozen=True)
class Job:
    name: str
    media: Media
    keyframes: np.ndarray | None = None
    boxes: pd.DataFrame | None = None

    @property
    def name_for_rules(self) -> str:
        """Only a dataset's name for it does not depend on which other videos were given."""
        return name_for_rules(self.media.path) if self.keyframes is None else self.name


@dataclass(frozen=True)
class Batch:
    """It is pickled to each process that shares the work, and loads its model there."""

    model: Path
    jobs: Sequence[Job]
    parts: Path
    interval: float = 1.0
    store: Path | None = None  # to read the videos through
    render: bool = False
    cvat: bool = False
    ava: bool = False
    time_offset: float = 0

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.model)

    def run(self, number: int, on_progress: Callable[[float], object] = lambda seconds: None) -> str | None:
        """Write one job's part. Returns what is wrong with its video, if anything is."""
        job, predictor = self.jobs[number], self.predictor
        try:
            video = job.media
            if self.store:
                video = replace(
                    video, path=stored_entry(video, self.store, predictor.bundle.store), start=video.start or 0
                )
            with replacing(self.parts / str(number)) as folder, ExitStack() as files:
                folder.mkdir()
                writers = self._writers(job, folder, files)
                for moment in predictor.stream(video, self.interval, job.boxes, job.keyframes, job.name_for_rules):
                    for write in writers:
                        write(moment)
                    on_progress(moment.seconds)
        except UnreadableVideo as error:
            return error.reason
        except (UserError, OSError):  # of the options, the model or the disk, which the other videos would meet too
            raise
        except Exception as error:
            return f"it made prediction fail with {error!r}"
        return None

    def join(self, numbers: Sequence[int], out: Path) -> None:
        """These jobs' parts become the files in `out`."""
        headers: dict[str, list[str]] = {PREDICTIONS: COLUMNS, SEGMENTS: SEGMENT_COLUMNS} | (
            {AVA: []} if self.ava else {}
        )
        for name, header in headers.items():
            with replacing(out / name) as draft, draft.open("wb") as file:
                file.write(",".join(header).encode() + b"\n" if header else b"")
                for number in numbers:
                    with (self.parts / str(number) / name).open("rb") as part:
                        shutil.copyfileobj(part, file)
        if self.ava:
            (self.parts / str(numbers[0]) / LABEL_MAP).replace(out / LABEL_MAP)
        for number in numbers:
            for pattern, path in self.own_files(self.jobs[number], out).items():
                path.parent.mkdir(parents=True, exist_ok=True)
                (self.parts / str(number) / Path(pattern).name).replace(path)

    def own_files(self, job: Job, out: Path) -> Mapping[str, Path]:
        wanted = [RENDERED] * self.render + [CVAT] * self.cvat
        return {pattern: out / pattern.format(job.name) for pattern in wanted}

    def _writers(self, job: Job, folder: Path, files: ExitStack) -> list[tables.Writer]:
        bundle = self.predictor.bundle
        writers = [
            tables.predictions(folder / PREDICTIONS, job.name, bundle.classes),
            tables.segments(folder / SEGMENTS, job.name, bundle.classes),
        ]
        if self.ava:
            ids = class_ids(bundle.ids)
            write_label_map(folder / LABEL_MAP, ids)
            writers.append(tables.ava(folder / AVA, job.name, list(ids.values()), self.time_offset))
        if self.render:
            writers.append(rendering(folder / Path(RENDERED).name, job.media, bundle.classes))
        if self.cvat:
            multi_label = bundle.model is None or bundle.model.card.multi_label
            writers.append(
                cvat(folder / Path(CVAT).name, job.media, bundle.classes if bundle.model else [], multi_label)
            )
        return [files.enter_context(writer) for writer in writers]
