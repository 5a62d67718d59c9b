"""The `check` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from actorlab.core.errors import Problem, UserError, raise_if_problems
from actorlab.data.checks import find_problems, find_schema_problems
from actorlab.data.dataset import Dataset
from actorlab.data.gaps import DatasetGaps
from actorlab.data.profile import DatasetProfile
from actorlab.reports.dataset import print_profile
from actorlab.video.probe import EVERY_FRAME, probe_videos


def check(
    folder: Annotated[Path, typer.Argument(metavar="DATASET")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every bad row.")] = False,
    decode: Annotated[bool, typer.Option(help="Decode every frame, as `prepare` does, not only each end.")] = False,
) -> None:
    """Describe a dataset, and validate its tables and videos. The exit code is 2 if anything is wrong."""
    profile, problems = _examine(folder, decode)
    if as_json:
        counts = asdict(profile) if profile else {"videos": 0, "keyframes": 0, "boxes": 0, "classes": {}}
        print(json.dumps(counts | {"errors": [vars(problem) for problem in problems]}))
    elif profile:
        print_profile(profile)
    raise_if_problems(problems, f"{folder} has problems.")
    if not as_json:
        print(f"{folder} has no problems.")


def _examine(folder: Path, decode: bool) -> tuple[DatasetProfile | None, list[Problem]]:
    try:
        dataset = Dataset.load(folder)
    except UserError as error:
        return None, [Problem(str(folder), None, str(error), "The dataset cannot be opened", "import it again.")]
    if problems := find_schema_problems(dataset):
        return None, problems
    media = dataset.media(folder)
    last_labels = dataset.keyframes.groupby("video").seconds.max().to_dict()
    probed, unreadable = probe_videos(media, dict.fromkeys(media, EVERY_FRAME) if decode else last_labels)
    problems = find_problems(dataset, {name: one.duration for name, one in probed.items()})
    gaps = DatasetGaps.from_dataset(dataset, {name: one.timeline for name, one in probed.items()})
    problems = [*(error.as_problem() for error in unreadable.values()), *gaps.problems(any_damage=decode), *problems]
    return DatasetProfile.from_dataset(dataset.without_videos(gaps.reasons()) if gaps.keyframes else dataset), problems
