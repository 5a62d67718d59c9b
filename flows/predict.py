#!/usr/bin/env python3
"""A model and videos in, people and their actions out."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from actorlab.components.data.dataset import Dataset
from actorlab.components.data.video_files import bare_name
from actorlab.components.errors import Problem, UserError, refuse_if_any
from actorlab.components.inference.batch import PREDICTIONS, SEGMENTS, Batch, Job
from actorlab.components.platform.locating import located
from actorlab.components.platform.versioning import store_for
from actorlab.components.progress import progress_bar
from actorlab.components.video.media import VIDEO_EXTENSIONS, Media, printable
from actorlab.flows.launch import MODEL_HELP, TrustCode, launch

MANY_VIDEOS = 16  # with fewer, starting a private cluster tends to cost more than it saves
LEFT_OUT = "Not predicted", "if the file is damaged, replace it with a whole copy."


def predict(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    videos: Annotated[list[Path], typer.Argument(metavar="VIDEO...", help="Files, or folders of them.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the results.")],
    interval: Annotated[float, typer.Option(help="Seconds between keyframes.")] = 1.0,
    render: Annotated[bool, typer.Option("--render", help="Also draw the results on each video.")] = False,
    cvat: Annotated[bool, typer.Option("--cvat", help="Also write CVAT's XML for each video.")] = False,
    ava: Annotated[bool, typer.Option("--ava", help="Also write AVA's CSV, and its label map.")] = False,
    time_offset: Annotated[float, typer.Option(help="Seconds to add to the times in AVA's CSV.")] = 0,
    keyframes: Annotated[Path | None, typer.Option(metavar="DATASET", help="Look at this dataset's keyframes.")] = None,
    boxes: Annotated[Path | None, typer.Option(metavar="DATASET", help="Take its people too, and detect none.")] = None,
    stored: Annotated[bool, typer.Option("--stored", help="Read through the clip store, as evaluate does.")] = False,
    cluster: Annotated[
        bool | None, typer.Option(help=f"Use Ray. By default, with RAY_ADDRESS or from {MANY_VIDEOS} videos.")
    ] = None,
    trust_code: TrustCode = False,
) -> Path:
    """Write predictions.csv, with a row for each person and action, and segments.csv, with who did what when."""
    if time_offset and not ava:
        raise UserError("--time-offset is for --ava alone.")
    if cvat and stored:
        raise UserError("--cvat numbers the source's frames, so it cannot go with --stored.")
    if boxes and keyframes:
        raise UserError("--boxes brings its own keyframes, so it cannot go with --keyframes.")
    jobs = [Job(name, Media(path)) for name, path in _named(videos, out).items()]
    if dataset := boxes or keyframes:
        jobs = _from_dataset(jobs, dataset, with_people=bool(boxes))
    elif empty := [job.media.path for job in jobs if job.media.path.is_dir()]:
        raise UserError(f"There is no video file in {empty[0]}. Pictures must be named one by one.")
    out.mkdir(parents=True, exist_ok=True)
    with (
        located(model, trust_code) as folder,
        tempfile.TemporaryDirectory(dir=out.resolve(), prefix=".partial-") as parts,
    ):
        store = (store_for(Path.cwd()) or Path(parts, "store")) if stored else None
        batch = Batch(folder.resolve(), jobs, Path(parts), interval, store, render, cvat, ava, time_offset)
        sources = {job.media.path.resolve() for job in jobs}
        if taken := [path for job in jobs for path in batch.own_files(job, out).values() if path.resolve() in sources]:
            raise UserError(f"{taken[0]} is one of the videos, and would be written over. Choose another --out.")
        if cluster is None:
            cluster = len(jobs) >= (2 if "RAY_ADDRESS" in os.environ else MANY_VIDEOS)
        faults = dict(sorted(_run(batch, cluster)))
        problems = [
            Problem(printable(str(jobs[n].media.path)), None, fault, *LEFT_OUT) for n, fault in faults.items() if fault
        ]
        if len(problems) == len(jobs):
            refuse_if_any(problems, "No video could be read, and nothing was written.")
        batch.join([number for number, fault in faults.items() if not fault], out)
    print(f"Wrote {out / PREDICTIONS} and {out / SEGMENTS}, for {len(jobs) - len(problems):,} of {len(jobs):,} videos.")
    refuse_if_any(problems, "Some videos were left out.")
    return out / PREDICTIONS


def _run(batch: Batch, cluster: bool) -> Iterator[tuple[int, str | None]]:
    with progress_bar("Predicting", len(batch.jobs), "video") as bar:

        def show(seconds: float) -> None:
            bar.set_postfix_str(f"at {seconds:,.0f} s", refresh=False)
            bar.update(0)

        if cluster:
            from actorlab.components.platform.predicting import (
                predict_on_cluster,  # here, so that one video needs no Ray
            )

            results = predict_on_cluster(batch)
        else:
            results = ((number, batch.run(number, show)) for number in range(len(batch.jobs)))
        for result in results:
            yield result
            bar.update()


def _named(videos: list[Path], out: Path) -> dict[str, Path]:
    """By their paths from the folder that they share, without extensions unless two would then be alike."""
    paths = [Path(os.path.abspath(file)) for video in videos for file in _files_in(video, out) or [video]]  # noqa: PTH100
    shared = os.path.commonpath([path.parent for path in paths])
    full = {printable(path.relative_to(shared).as_posix()): path for path in paths}
    bare = {bare_name(name): path for name, path in full.items()}
    return bare if len(bare) == len(full) else full


def _files_in(folder: Path, out: Path) -> list[Path]:
    """Without hidden files, and without what an earlier run rendered."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in VIDEO_EXTENSIONS
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.resolve().is_relative_to(out.resolve() / "rendered")
    )


def _from_dataset(jobs: list[Job], folder: Path, with_people: bool) -> list[Job]:
    """Its videos go by the names that it gives them."""
    dataset = Dataset.load(folder)
    known = {
        media.path.resolve(): Job(name, replace(media, path=media.path.resolve()))
        for name, media in dataset.media(folder).items()
    }
    if strangers := [str(job.media.path) for job in jobs if job.media.path.resolve() not in known]:
        raise UserError(f"These are not among the videos of {folder}: {', '.join(strangers)}.")
    keyframes, people = (table.groupby("video").indices for table in (dataset.keyframes, dataset.boxes))
    return [
        replace(
            job,
            keyframes=dataset.keyframes.seconds.to_numpy()[keyframes.get(job.name, [])],
            boxes=dataset.boxes.iloc[people.get(job.name, [])] if with_people else None,
        )
        for job in (known[one.media.path.resolve()] for one in jobs)
    ]


if __name__ == "__main__":
    launch(predict)
