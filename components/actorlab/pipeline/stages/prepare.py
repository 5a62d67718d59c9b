"""The `prepare` stage, which turns the dataset into checked and split tables, a clip store and a report."""

from pathlib import Path

from actorlab.core.atomic import atomic_write
from actorlab.core.errors import raise_if_problems
from actorlab.core.section import fingerprint
from actorlab.data.classes import rename_classes, unlabelled_classes
from actorlab.data.dataset import PreparedDataset
from actorlab.data.profile import DatasetProfile
from actorlab.data.splits import assign_splits, drop_leaked_videos, group_duplicate_videos, split_units
from actorlab.pipeline.datasets import HAS_PROBLEMS, check_and_store
from actorlab.pipeline.session import Session
from actorlab.pipeline.stage import Stage
from actorlab.reports.dataset import write_dataset_report
from actorlab.runtime.mlflow.tracking import tracked

REPORT = "reports/data"


def prepare(session: Session) -> None:
    """Check the dataset, choose its validation videos, fill the clip store, and write a report on the data."""
    with session.locking(STAGE.name):
        destination = write_prepared(session)
        prepared = PreparedDataset.load(destination, session.store)
    profile = DatasetProfile.from_dataset(prepared.dataset)
    report = session.root / REPORT if destination == session.output(STAGE.name) else destination / "report"
    with tracked(session, STAGE.name) as run:
        with atomic_write(report) as draft:
            write_dataset_report(draft, prepared, profile)
        run.report(0, {f"data/{name}": getattr(profile, name) for name in ("videos", "keyframes", "boxes")})
        run.attach(report, "report")
    print(*profile.warnings(), f"The report on the data is {report / 'index.html'}", sep="\n")


def write_prepared(session: Session) -> Path:
    """Check, store and split the main dataset, and return the folder of its tables."""
    from actorlab.data import checks  # here, so that later stages do not wait for Great Expectations

    checked, settings = check_and_store(session, session.dataset_folder), session.settings.data
    dataset = checked.dataset
    if unlabelled := unlabelled_classes(dataset):
        print(f"Left out the classes that no video is labelled for: {', '.join(unlabelled)}.")
        dataset = rename_classes(dataset, dict.fromkeys(unlabelled))
    media, hashes_of = dataset.media(session.dataset_folder), session.data_version.hashes_of
    contents = {video: fingerprint(list(hashes_of(one).values())) for video, one in media.items()}
    split = assign_splits(group_duplicate_videos(dataset, contents), settings)
    if not (dataset.videos.split == "val").any():
        problems = checks.find_split_problems(split.videos, split_units(split.videos, settings))
        raise_if_problems(problems, HAS_PROBLEMS.format(session.dataset_folder))
    split = drop_leaked_videos(split, contents)

    destination = session.destination(STAGE.name)
    with session.writing(STAGE.name, destination) as draft:
        PreparedDataset(split, checked.entries).save(draft)
    sizes = ", ".join(f"{count} {name}" for name, count in split.videos.split.value_counts().items())
    print(f"Prepared {split.summary()} ({sizes}) in {destination}.")
    return destination


STAGE = Stage(
    name="prepare",
    run=prepare,
    make=write_prepared,
    output="prepared",
    dvc_outputs={"outs": ["prepared", REPORT]},
    sections=("data", "store"),
    code=("pipeline/datasets.py", "data", "video"),
)
