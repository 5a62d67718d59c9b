"""The boxes that an action model is scored on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from actorlab.components.atomic import replacing
from actorlab.components.data.dataset import Dataset
from actorlab.components.data.tables import BOX, KEYFRAME
from actorlab.components.detection.hub import DetectorSettings, HubDetector, detector_identity
from actorlab.components.errors import UserError
from actorlab.components.progress import progress_bar
from actorlab.components.section import Section, fingerprint
from actorlab.components.video.reader import open_stored

CACHE_VERSION = 1
COLUMNS = ["seconds", *BOX, "score"]


class ProposeSettings(Section):
    boxes: Literal["detector", "imported", "truth"] = Field("detector", description="`detector`, `imported` or `truth`")
    every: int = Field(1, ge=1, description="Score one keyframe in this many")
    detector: DetectorSettings = DetectorSettings()

    @property
    def origin(self) -> str:
        return {"truth": "ground truth", "imported": "imported proposals"}.get(self.boxes, self.detector.model)


@dataclass(frozen=True)
class Proposals:
    """`keyframes` are all that were looked at; one with no row in `people` had nobody to be found."""

    keyframes: pd.DataFrame
    people: pd.DataFrame

    def save(self, folder: Path) -> None:
        folder.mkdir()
        self.keyframes.to_parquet(folder / "keyframes.parquet", index=False)
        self.people.to_parquet(folder / "people.parquet", index=False)

    @classmethod
    def load(cls, folder: Path) -> "Proposals":
        return cls(pd.read_parquet(folder / "keyframes.parquet"), pd.read_parquet(folder / "people.parquet"))


def true_people(dataset: Dataset) -> pd.DataFrame:
    return dataset.boxes[[*KEYFRAME, *BOX]].assign(score=1.0)


def detected_people(detector: HubDetector, entry: Path, seconds: np.ndarray) -> pd.DataFrame:
    found = detector.detect(open_stored(entry), seconds)
    times = np.repeat(seconds, [len(rows) for rows in found])
    return pd.DataFrame(np.column_stack([times, np.concatenate(found)]), columns=COLUMNS)


def _best(people: pd.DataFrame, settings: DetectorSettings) -> pd.DataFrame:
    confident = people[people.score > settings.threshold].sort_values("score", ascending=False, kind="stable")
    return confident.groupby(KEYFRAME).head(settings.max_people).sort_index(ignore_index=True)


def make_proposals(dataset: Dataset, entries: dict[str, Path], settings: ProposeSettings, kept: Path) -> Proposals:
    """Each video's detections stay in the folder `kept`, so only new videos cost anything."""
    never_run = sorted(set(dataset.videos.video) - set(dataset.proposals.video.unique()))
    dataset = dataset.thinned(settings.every)
    if settings.boxes == "truth":
        return Proposals(dataset.keyframes, true_people(dataset))
    if settings.boxes == "imported":
        if never_run:
            raise UserError(f"No proposals were imported for {', '.join(never_run)}. Import them with --proposals.")
        return Proposals(dataset.keyframes, _best(dataset.proposals, settings.detector))
    get_detector: Callable[[], HubDetector] = cache(lambda: HubDetector(settings.detector))
    identity, tables = detector_identity(settings.detector), []
    with progress_bar("Finding people", len(dataset.keyframes), "keyframe") as bar:
        for video, seconds in dataset.keyframes.groupby("video").seconds:
            path = kept / f"{fingerprint(CACHE_VERSION, entries[video].name, identity, seconds.tolist())}.parquet"
            if not path.exists():
                with replacing(path) as draft:
                    detected_people(get_detector(), entries[video], seconds.to_numpy()).to_parquet(draft)
            tables.append(pd.read_parquet(path).assign(video=video))
            bar.update(len(seconds))
    return Proposals(dataset.keyframes, pd.concat(tables, ignore_index=True)[["video", *COLUMNS]])
