#!/usr/bin/env python3
"""A dataset in, everything that is wrong with it out."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from actorlab.components.data.checks import find_problems, find_schema_problems, note_divided_groups
from actorlab.components.data.dataset import Dataset
from actorlab.components.errors import Problem, UserError, refuse_if_any
from actorlab.components.video.survey import survey
from actorlab.flows.launch import launch


def check(
    folder: Annotated[Path, typer.Argument(metavar="DATASET")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every bad row.")] = False,
) -> None:
    """Validate a dataset's tables and videos. The exit code is 2 if anything is wrong."""
    counts: dict[str, object] = {"videos": 0, "keyframes": 0, "boxes": 0, "classes": {}}
    try:
        dataset = Dataset.load(folder)
    except UserError as error:
        problems = [Problem(str(folder), None, str(error), "The dataset cannot be opened", "import it again.")]
    else:
        counts |= {name: len(getattr(dataset, name)) for name in ("videos", "keyframes", "boxes")}
        if not (problems := find_schema_problems(dataset)):
            counts["classes"] = dataset.instances()
            timelines, problems = survey(dataset.video_files(folder))
            problems += find_problems(dataset, {name: timeline.duration for name, timeline in timelines.items()})
            note_divided_groups(dataset)

    if as_json:
        print(json.dumps(counts | {"errors": [asdict(problem) for problem in problems]}))
    refuse_if_any(problems, f"{folder} has problems.")
    if not as_json:
        print(f"{folder} is sound: {dataset.summary()}.")
        print("\n".join(f"{count:>9,}  {name}" for name, count in dataset.instances().items()))


if __name__ == "__main__":
    launch(check)
