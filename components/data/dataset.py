"""A dataset: three Parquet tables and a small manifest."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from actorlab.components.errors import UserError, require_format
from actorlab.components.section import Section

FORMAT_VERSION = 1
MANIFEST = "dataset.json"
KEYFRAME = ["video", "seconds"]
BOX = ["x1", "y1", "x2", "y2"]

_TEXT, _NAMES = pa.string(), pa.list_(pa.string())
SCHEMAS = {
    "videos": pa.schema(
        {
            "video": _TEXT,
            "path": _TEXT,  # from the dataset's folder
            "width": pa.int64(),  # of the picture that was labelled, for protocols that count pixels
            "height": pa.int64(),
            "group": _TEXT,  # null: a group of its own
            "split": _TEXT,  # null: ours to choose
            "labelled": _NAMES,  # the classes that were looked for in this video
        }
    ),
    "keyframes": pa.schema({"video": _TEXT, "seconds": pa.float64()}),
    "boxes": pa.schema(
        {"video": _TEXT, **dict.fromkeys(["seconds", *BOX], pa.float64()), "track": pa.int64(), "actions": _NAMES}
    ),
}


class Manifest(Section):
    format_version: int = FORMAT_VERSION
    source: str  # the format that it was imported from
    classes: dict[str, int | None]  # name to the source's id
    multi_label: bool


@dataclass(frozen=True)
class Dataset:
    """`keyframes` lists every labelled moment, with people or without; `boxes` has a row for each person."""

    manifest: Manifest
    videos: pd.DataFrame
    keyframes: pd.DataFrame
    boxes: pd.DataFrame

    @property
    def classes(self) -> list[str]:
        return list(self.manifest.classes)

    def summary(self) -> str:
        return f"{len(self.videos):,} videos, {len(self.keyframes):,} keyframes and {len(self.boxes):,} boxes"

    def instances(self) -> dict[str, int]:
        """How many boxes have each class."""
        counts = self.boxes.actions.explode().value_counts()
        return {name: int(counts.get(name, 0)) for name in self.classes}

    def video_files(self, folder: Path) -> dict[str, Path]:
        """Each video's file, given the dataset's folder."""
        return {video: folder / path for video, path in self.videos[["video", "path"]].dropna().to_numpy()}

    def of_split(self, split: str) -> "Dataset":
        videos = self.videos[self.videos.split == split].reset_index(drop=True)
        if videos.empty:
            present = ", ".join(sorted(self.videos.split.dropna().unique()))
            raise UserError(f"The dataset has no {split} split. It has: {present}.")
        return replace(self, videos=videos).at(self.keyframes[self.keyframes.video.isin(videos.video)])

    def at(self, keyframes: pd.DataFrame) -> "Dataset":
        """The labels of these keyframes alone."""
        keyframes = keyframes[KEYFRAME].sort_values(KEYFRAME, ignore_index=True)
        return replace(self, keyframes=keyframes, boxes=keyframes.merge(self.boxes, on=KEYFRAME))

    def thinned(self, every: int) -> "Dataset":
        """The middle one of every `every` keyframes in each video; of a shorter video, its middle one."""
        ordered = self.keyframes.sort_values(KEYFRAME)
        by_video = ordered.groupby("video").seconds
        middle = np.minimum(every, by_video.transform("size")) // 2
        return self.at(ordered[by_video.cumcount() % every == middle])

    def action_matrix(self) -> np.ndarray:
        """(boxes, classes): who does what."""
        return self._multi_hot(self.boxes.actions)

    def labelled_matrix(self, videos: pd.Series) -> np.ndarray:
        """(len(videos), classes): where an absent action really is absent, and not merely unlabelled."""
        return self._multi_hot(self.videos.labelled)[pd.Index(self.videos.video).get_indexer(videos)]

    def _multi_hot(self, name_lists: pd.Series) -> np.ndarray:
        names = name_lists.reset_index(drop=True).explode().dropna()
        matrix = np.zeros((len(name_lists), len(self.classes)), bool)
        matrix[names.index, pd.Index(self.classes).get_indexer(names)] = True
        return matrix

    def save(self, folder: Path) -> None:
        """The manifest goes last, so a folder that has one is whole."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, schema in SCHEMAS.items():
            table = pa.Table.from_pandas(getattr(self, name), schema, preserve_index=False)
            pq.write_table(table.replace_schema_metadata(), folder / f"{name}.parquet")
        (folder / MANIFEST).write_bytes(self.manifest.model_dump_json(indent=2).encode() + b"\n")

    @classmethod
    def load(cls, folder: Path) -> "Dataset":
        """The tables as they are on disk; `checks` says whether they make sense."""
        if not (folder / MANIFEST).is_file():
            raise UserError(f"{folder} is not a dataset: it has no {MANIFEST}. Make one with `actorlab import`.")
        return cls(_read_manifest(folder / MANIFEST), *(_read_table(folder / f"{name}.parquet") for name in SCHEMAS))


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_bytes())
        require_format(fields.get("format_version"), FORMAT_VERSION, path)
        return Manifest.model_validate(fields)
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, ValidationError) as error:
        raise UserError(f"{path} is not a valid manifest: {error}") from error


def _read_table(path: Path) -> pd.DataFrame:
    try:
        return pq.read_table(path).to_pandas().reset_index(drop=True)
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{path} is missing or is not a Parquet table: {error}") from error
