"""The `predict` command."""

import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from actorlab.cli.options import MODEL_HELP, TrustCode
from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.core.paths import RemotePath, StoragePath, remove_tree
from actorlab.core.progress import progress_bar
from actorlab.inference.batch import (
    PREDICTIONS_FILE,
    SEGMENTS_FILE,
    BatchPredictor,
    VideoResult,
    make_video_jobs,
    match_jobs_to_dataset,
)
from actorlab.pipeline.loading import open_bundle
from actorlab.runtime.environment import job_has_working_dir, parse_storage_path, shared_storage
from actorlab.runtime.layout import store_for

MANY_VIDEOS = 16  # with fewer, starting a private cluster tends to cost more than it saves
LEFT_OUT = "Not predicted", "if the file is damaged, replace it with an undamaged copy."


def predict(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    videos: Annotated[
        list[str], typer.Argument(metavar="VIDEO...", help="Files or folders of them, here or at s3://.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the results, here or at s3://.")],
    interval: Annotated[float, typer.Option(help="Seconds between keyframes.")] = 1.0,
    render: Annotated[bool, typer.Option("--render", help="Also draw the results on each video.")] = False,
    cvat: Annotated[bool, typer.Option("--cvat", help="Also write CVAT's XML for each video.")] = False,
    ava: Annotated[bool, typer.Option("--ava", help="Also write AVA's CSV, and its label map.")] = False,
    time_offset: Annotated[float, typer.Option(help="Seconds to add to the times in AVA's CSV.")] = 0,
    keyframes: Annotated[
        Path | None, typer.Option(metavar="DATASET", help="Predict on this dataset's keyframes.")
    ] = None,
    boxes: Annotated[Path | None, typer.Option(metavar="DATASET", help="Use its keyframes and its boxes.")] = None,
    stored: Annotated[bool, typer.Option("--stored", help="Read through the clip store, as evaluate does.")] = False,
    cluster: Annotated[
        bool | None, typer.Option(help=f"Use Ray. By default, with RAY_ADDRESS or from {MANY_VIDEOS} videos.")
    ] = None,
    trust_code: TrustCode = False,
) -> StoragePath:
    """Write predictions.csv, with a row for each person and action, and segments.csv, with who did what when."""
    if time_offset and not ava:
        raise UserError("--time-offset applies only with --ava.")
    if cvat and stored:
        raise UserError("--cvat numbers the source's frames, so it cannot be used with --stored.")
    if boxes and keyframes:
        raise UserError("--boxes brings its own keyframes, so it cannot be used with --keyframes.")
    results = _results_folder(out)
    jobs = make_video_jobs([parse_storage_path(video) for video in videos], results)
    if dataset := boxes or keyframes:
        jobs = match_jobs_to_dataset(jobs, dataset, with_people=bool(boxes))
    elif empty := [job.media.path for job in jobs if job.media.path.is_dir()]:
        raise UserError(f"There is no video file in {empty[0]}. Pictures must be named one by one.")
    if cluster is None:
        cluster = len(jobs) >= (2 if "RAY_ADDRESS" in os.environ else MANY_VIDEOS) or job_has_working_dir()
    with open_bundle(model, trust_code) as folder, _scratch(results, cluster) as scratch:
        batch = BatchPredictor(
            folder.resolve(), jobs, scratch, interval, stored, store_for(Path.cwd()), render, cvat, ava, time_offset
        )
        sources = {job.stored_at or job.media.path.resolve() for job in jobs}
        written = [place for job in jobs for place in batch.video_outputs(job, results).values()]
        if taken := [place for place in written if (place.resolve() if isinstance(place, Path) else place) in sources]:
            raise UserError(f"{taken[0]} is one of the videos, and would be written over. Choose another --out.")
        if isinstance(scratch, RemotePath):
            batch = batch.uploaded_to(scratch)
        outcomes = dict(sorted(_run(batch, cluster)))
        faults = {number: outcome.fault for number, outcome in outcomes.items()}
        problems = [Problem(jobs[n].address, None, fault, *LEFT_OUT) for n, fault in faults.items() if fault]
        if len(problems) == len(jobs):
            raise_if_problems(problems, "No video could be read, and nothing was written.")
        batch.merge_parts([number for number, fault in faults.items() if not fault], results)
    for outcome in outcomes.values():
        if outcome.notes:
            print(outcome.notes, file=sys.stderr)
    share = f"{len(jobs) - len(problems):,} of {len(jobs):,} videos"
    print(f"Wrote {results / PREDICTIONS_FILE} and {results / SEGMENTS_FILE}, for {share}.")
    raise_if_problems(problems, "Some videos were left out.")
    return results / PREDICTIONS_FILE


def _results_folder(address: str) -> StoragePath:
    folder = parse_storage_path(address)
    if isinstance(folder, Path) and job_has_working_dir() and folder.resolve().is_relative_to(Path.cwd()):
        raise UserError("A job with --working-dir has a folder that does not last. Give --out an s3:// address.")
    if isinstance(folder, Path) and folder.is_file():
        raise UserError(f"--out names a folder, but {folder} is a file.")
    return folder


@contextmanager
def _scratch(results: StoragePath, cluster: bool) -> Iterator[StoragePath]:
    """For each video's own results, where every worker can write."""
    if cluster and "RAY_ADDRESS" in os.environ and (shared := shared_storage()):
        try:
            yield (scratch := shared / "scratch" / uuid.uuid4().hex)
        finally:
            remove_tree(scratch)
        return
    beside = results.resolve() if isinstance(results, Path) else Path.cwd()
    beside.mkdir(parents=True, exist_ok=True)
    with scratch_folder(beside) as folder:
        yield folder


def _run(batch: BatchPredictor, cluster: bool) -> Iterator[tuple[int, VideoResult]]:
    with progress_bar("Predicting", len(batch.jobs), "video") as bar:

        def show(seconds: float) -> None:
            bar.set_postfix_str(f"at {seconds:,.0f} s", refresh=False)
            bar.update(0)

        if cluster:
            from actorlab.runtime.ray.prediction import (
                predict_on_cluster,  # here, so that one video needs no Ray
            )

            results = predict_on_cluster(batch)
        else:
            results = ((number, batch.run(number, show)) for number in range(len(batch.jobs)))
        for result in results:
            yield result
            bar.update()
