"""A dataset's profile, for the terminal and as an HTML page with example images of each class."""

from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.table import Column, Table

from actorlab.data.dataset import PreparedDataset
from actorlab.data.profile import DatasetProfile
from actorlab.data.tables import KEYFRAME
from actorlab.reports.drawing import spread_over_videos, thumbnail
from actorlab.reports.pages import write_page

EXAMPLES, THUMBNAIL = 4, 400


def print_profile(profile: DatasetProfile) -> None:
    """Print the counts, histograms and warnings of a profile."""
    console = Console(markup=False, emoji=False, highlight=False)
    counts = ("videos", "keyframes", "boxes", "ignore_regions")
    console.print(", ".join(f"{getattr(profile, name):,} {name.replace('_', ' ')}" for name in counts))
    for title, columns in (
        ("Class", profile.classes_by_split),
        ("Box height (px)", {"boxes": profile.box_heights}),
        ("People", {"keyframes": profile.people_per_keyframe}),
    ):
        table = Table(Column(title, overflow="fold"), *(Column(name, justify="right") for name in columns), box=None)
        for row in next(iter(columns.values()), {}):
            table.add_row(row, *(f"{column[row]:,}" for column in columns.values()))
        console.print("", table, sep="\n")
    console.print("", *profile.warnings(), sep="\n", soft_wrap=True)


def write_dataset_report(folder: Path, prepared: PreparedDataset, profile: DatasetProfile) -> None:
    """Create `folder` with `index.html`. Its images never come from the test split."""
    dataset = prepared.dataset
    dataset = dataset.of_videos(dataset.videos.video[dataset.videos.split != "test"])
    chosen = dict(zip(dataset.classes, dataset.action_matrix().T, strict=True)) or {"People": slice(None)}
    sheets = {name: _contact_sheet(prepared, dataset.boxes[rows]) for name, rows in chosen.items()}
    folder.mkdir()
    summary = prepared.dataset.summary()
    write_page(folder, "dataset.html", summary=summary, profile=profile, cautions=profile.warnings(), sheets=sheets)


def _contact_sheet(prepared: PreparedDataset, people: pd.DataFrame) -> list[tuple[str, str]]:
    """Return the captions and JPEGs of a few keyframes with these people."""
    keyframes = people[KEYFRAME].sample(min(len(people), 200), random_state=0).drop_duplicates()
    examples = []
    for video, seconds in spread_over_videos(keyframes, EXAMPLES):
        here = people[(people.seconds == seconds) & (people.video == video)]
        examples.append((f"{video}, {seconds:g} s", thumbnail(prepared.entries[video], seconds, here, THUMBNAIL)))
    return examples
