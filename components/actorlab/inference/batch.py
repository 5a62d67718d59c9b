"""Many videos into one folder of files. Each video is written apart first, so a bad one costs only itself."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.core.places import Place, Remote, as_it_is_now, carried, on_disk, side_by_side, writing
from actorlab.data.classes import class_ids
from actorlab.data.exporters.ava import write_label_map
from actorlab.inference.moments import COLUMNS
from actorlab.inference.predictor import Predictor, gap_note, name_for_rules
from actorlab.inference.segments import SEGMENT_COLUMNS
from actorlab.inference.writers import tables
from actorlab.inference.writers.cvat import cvat
from actorlab.inference.writers.rendering import rendering
from actorlab.video.ingest import stored_entry
from actorlab.video.media import Media, UnreadableVideo, printable
from actorlab.video.timeline import Gap

PREDICTIONS, SEGMENTS, AVA, LABEL_MAP = "predictions.csv", "segments.csv", "ava.csv", "labels.pbtxt"
RENDERED, CVAT = "rendered/{}.mp4", "cvat/{}.xml"
RESULTS = PREDICTIONS, SEGMENTS, AVA, LABEL_MAP, Path(RENDERED).parent


@dataclass(frozen=True)
class Job:
    name: str
    media: Media
    keyframes: np.ndarray | None = None
    boxes: pd.DataFrame | None = None
    stored_at: Place | None = None  # if its file is not on this disk

    @property
    def address(self) -> str:
        return printable(str(self.stored_at or self.media.path))

    @contextmanager
    def opened(self) -> Iterator[Media]:
        if self.stored_at and not self.stored_at.exists():
            raise UnreadableVideo(self.media.path, "there is no such file")
        with as_it_is_now(self.stored_at or self.media.path) as path:
            yield replace(self.media, path=path)

    @property
    def name_for_rules(self) -> str:
        """Only a dataset's name for it does not depend on which other videos were given."""
        return name_for_rules(self.media.path) if self.keyframes is None else self.name


class JobResult(NamedTuple):
    fault: str = ""  # why the video has no predictions
    notes: str = ""  # a line for each span of it that was left out


@dataclass(frozen=True)
class Batch:
    """It is pickled to each process that shares the work, and loads its model there."""

    model: Place
    jobs: Sequence[Job]
    parts: Place
    interval: float = 1.0
    stored: bool = False  # read the videos through a clip store
    store: Path | None = None  # None keeps no video in it for longer than it is needed
    render: bool = False
    cvat: bool = False
    ava: bool = False
    time_offset: float = 0

    @cached_property
    def predictor(self) -> Predictor:
        with on_disk(self.model) as folder:
            return Predictor(folder)

    def carried_to(self, scratch: Remote) -> Batch:
        """For nodes that do not share this disk."""

        def carry(job: Job) -> Job:
            is_here = job.stored_at is None and job.media.path.exists()
            return replace(job, stored_at=carried(job.media.path, scratch)) if is_here else job

        assert isinstance(self.model, Path)
        jobs = side_by_side(carry, self.jobs)
        return replace(self, model=carried(self.model, scratch), jobs=jobs, parts=scratch / "parts", store=None)

    def run(self, number: int, on_progress: Callable[[float], object] = lambda seconds: None) -> JobResult:
        """Write one job's part."""
        job, predictor, gaps = self.jobs[number], self.predictor, list[Gap]()
        try:
            with job.opened() as video, writing(self.parts / str(number)) as folder, ExitStack() as files:
                folder.mkdir()
                writers = self._writers(replace(job, media=video), folder, files)
                if self.stored:
                    store = self.store or files.enter_context(scratch_folder())
                    entry = stored_entry(video, store, predictor.bundle.store)
                    video = replace(video, path=entry, start=video.start or 0)
                asked = self.interval, job.boxes, job.keyframes, job.name_for_rules
                for moment in predictor.stream(video, *asked, on_gap=gaps.append):
                    for write in writers:
                        write(moment)
                    on_progress(moment.seconds)
        except UnreadableVideo as error:
            return JobResult(error.reason)
        except UserError, OSError:  # of the options, the model or the disk, which the other videos would meet too
            raise
        except Exception as error:
            return JobResult(f"it made prediction fail with {error!r}")
        return JobResult(notes="\n".join(gap_note(job.address, gap) for gap in gaps))

    def join(self, numbers: Sequence[int], out: Place) -> None:
        """These jobs' parts become the files in `out`."""
        headers: dict[str, list[str]] = {PREDICTIONS: COLUMNS, SEGMENTS: SEGMENT_COLUMNS} | (
            {AVA: []} if self.ava else {}
        )
        with ExitStack() as drafts:
            files = {
                name: drafts.enter_context(drafts.enter_context(writing(out / name)).open("wb")) for name in headers
            }
            for name, header in headers.items():
                files[name].write(",".join(header).encode() + b"\n" if header else b"")
            for number in numbers:
                whole = {LABEL_MAP: out / LABEL_MAP} if self.ava and number == numbers[0] else {}
                with as_it_is_now(self.parts / str(number)) as part:
                    for name, file in files.items():
                        with (part / name).open("rb") as rows:
                            shutil.copyfileobj(rows, file)
                    for pattern, place in {**whole, **self.own_files(self.jobs[number], out)}.items():
                        with writing(place) as draft:
                            shutil.move(part / Path(pattern).name, draft)

    def own_files(self, job: Job, out: Place) -> Mapping[str, Place]:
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
        actions = bundle.classes if bundle.model else []
        if self.render:
            writers.append(rendering(folder / Path(RENDERED).name, job.media, actions))
        if self.cvat:
            multi_label = bundle.model is None or bundle.model.card.multi_label
            writers.append(cvat(folder / Path(CVAT).name, job.media, actions, multi_label))
        return [files.enter_context(writer) for writer in writers]
