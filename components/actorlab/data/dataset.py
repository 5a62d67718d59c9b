"""A dataset, which is a folder of Parquet tables with a small manifest, and the same dataset prepared for training."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from actorlab.core.errors import UserError, check_format_version
from actorlab.core.paths import StoragePath
from actorlab.core.section import Section
from actorlab.data.tables import (
    BOX_TABLES,
    KEYFRAME,
    SCHEMAS,
    TABLES_SINCE_VERSION_2,
    empty_table,
    flatten_names,
    keyframe_indices,
    multi_hot,
    to_frame,
    to_table,
)
from actorlab.video.media import Media
from actorlab.video.store import KEY_SEPARATOR

FORMAT_VERSION = 2
MANIFEST = "dataset.json"

STORE_KEYS = "store.json"


class Manifest(Section):
    """The contents of `dataset.json`: the classes, and where the labels came from."""

    format_version: int = FORMAT_VERSION
    sources: tuple[str, ...]  # the formats that it was imported from
    classes: dict[str, int | None]  # each name, with its id in the imported labels
    multi_label: bool
    left_out: dict[str, str] = {}  # noqa: RUF012  # labelled videos that could not be read, and why


@dataclass(frozen=True)
class Dataset:
    """Videos and their labels, as pandas tables with the columns of `tables.SCHEMAS`.

    `keyframes` lists every labelled time, whether or not it has people, and `boxes` has a row for each person on one.
    Methods that select or change something return a new dataset.
    """

    manifest: Manifest
    videos: pd.DataFrame
    keyframes: pd.DataFrame
    boxes: pd.DataFrame
    ignored: pd.DataFrame = field(default_factory=lambda: empty_table("ignored"))  # regions where nothing is scored
    proposals: pd.DataFrame = field(default_factory=lambda: empty_table("proposals"))  # another tool's detections
    partial: pd.DataFrame = field(default_factory=lambda: empty_table("partial"))
    origins: pd.DataFrame = field(default_factory=lambda: empty_table("origins"))

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of a model's outputs."""
        return list(self.manifest.classes)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return every table, by name."""
        return {name: getattr(self, name) for name in SCHEMAS}

    def summary(self) -> str:
        """Describe the dataset's size in words."""
        return f"{len(self.videos):,} videos, {len(self.keyframes):,} keyframes and {len(self.boxes):,} boxes"

    def class_counts(self) -> dict[str, int]:
        """Count the boxes that have each class."""
        counts = flatten_names(self.boxes.actions)[1].value_counts()
        return {name: int(counts.get(name, 0)) for name in self.classes}

    def media(self, folder: Path) -> dict[str, Media]:
        """Return the source of each video, given the dataset's folder."""
        rows = self.videos.dropna(subset=["video", "path"])[["video", "path", "fps", "start", "end"]]
        return {
            video: Media(folder / path, *(None if pd.isna(number) else float(number) for number in numbers))
            for video, path, *numbers in rows.itertuples(index=False)
        }

    def of_videos(self, videos: Collection[str]) -> Dataset:
        """Select these videos and their labels."""
        tables = {name: rows[rows.video.isin(videos)].reset_index(drop=True) for name, rows in self.tables().items()}
        return replace(self, **tables)

    def with_video_columns(self, **columns: object) -> Dataset:
        """Set columns of the `videos` table."""
        return replace(self, videos=self.videos.assign(**columns))

    def with_manifest(self, **fields: object) -> Dataset:
        """Set fields of the manifest."""
        return replace(self, manifest=self.manifest.model_copy(update=fields))

    def of_classes(self, names: Sequence[str]) -> Dataset:
        """Select these classes, in this order. Only the manifest changes."""
        return self.with_manifest(classes={name: self.manifest.classes[name] for name in names})

    def without_videos(self, reasons: Mapping[str, str]) -> Dataset:
        """Remove the videos that are the keys of `reasons`, and record the reasons in the manifest."""
        kept = self.of_videos(set(self.videos.video) - set(reasons))
        return kept.with_manifest(left_out=self.manifest.left_out | dict(reasons))

    def of_split(self, split: str) -> Dataset:
        """Select the videos of one split, with their labels sorted by video and time."""
        part = self.of_videos(self.videos.video[self.videos.split == split])
        if part.videos.empty:
            present = ", ".join(sorted(self.videos.split.dropna().unique()))
            raise UserError(f"The dataset has no {split} split. Its splits are: {present}.")
        return part.at_keyframes(part.keyframes)

    def at_keyframes(self, keyframes: pd.DataFrame) -> Dataset:
        """Select the labels of these keyframes, sorted by video and time."""
        keyframes = keyframes[KEYFRAME].sort_values(KEYFRAME, ignore_index=True)
        tables = {name: keyframes.merge(getattr(self, name), on=KEYFRAME) for name in BOX_TABLES}
        return replace(self, keyframes=keyframes, **tables)

    def sample_keyframes(self, keyframes: int) -> Dataset:
        """Select at most this many keyframes at random, with a fixed seed."""
        return self.at_keyframes(self.keyframes.sample(min(len(self.keyframes), keyframes), random_state=0))

    def subsample(self, every: int) -> Dataset:
        """Select the middle one of every `every` keyframes in each video. A shorter video keeps its middle one."""
        ordered = self.keyframes.sort_values(KEYFRAME)
        by_video = ordered.groupby("video").seconds
        middle = np.minimum(every, by_video.transform("size")) // 2
        return self.at_keyframes(ordered[by_video.cumcount() % every == middle])

    def action_matrix(self) -> np.ndarray:
        """Return each person's actions as a boolean matrix (boxes, classes)."""
        return multi_hot(self.boxes.actions, self.classes)

    def labelled_matrix(self, rows: pd.DataFrame, classes: Sequence[str] | None = None) -> np.ndarray:
        """Return a boolean matrix (rows, classes) of the classes that are labelled at each row's video and time.

        Where it is false, an absent action is unknown and not a negative, so the loss and the metrics mask it.
        """
        classes = self.classes if classes is None else classes
        labelled = multi_hot(self.videos.labelled, classes)[pd.Index(self.videos.video).get_indexer(rows.video)]
        if len(self.partial):
            indices = keyframe_indices(self.partial, rows).to_numpy()
            labelled[indices >= 0] = multi_hot(self.partial.labelled, classes)[indices[indices >= 0]]
        return labelled

    def save(self, folder: Path) -> None:
        """Write the tables and then the manifest, so that a folder with a manifest is complete."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, rows in self.tables().items():
            pq.write_table(to_table(name, rows).combine_chunks(), folder / f"{name}.parquet")
        (folder / MANIFEST).write_bytes(self.manifest.model_dump_json(indent=2).encode() + b"\n")

    @classmethod
    def load(cls, folder: Path) -> Dataset:
        """Read a dataset's folder. The tables are not validated here; `checks` does that."""
        if not (folder / MANIFEST).is_file():
            raise UserError(f"{folder} is not a dataset: it has no {MANIFEST}. Make one with `actorlab import`.")
        manifest = _read_manifest(folder / MANIFEST)
        stored = [name for name in SCHEMAS if manifest.format_version > 1 or name not in TABLES_SINCE_VERSION_2]
        tables = {name: _read_table(folder / f"{name}.parquet") for name in stored}
        return cls(manifest, **tables).with_manifest(format_version=FORMAT_VERSION)


@dataclass(frozen=True)
class PreparedDataset:
    """A checked dataset, with its splits assigned and its videos in the clip store."""

    dataset: Dataset
    entries: dict[str, StoragePath]  # each video's folder in the clip store

    def content_ids(self, split: str) -> dict[str, str]:
        """Return an id of the content of each video in a split. It does not depend on the store's settings."""
        videos = self.dataset.videos.video[self.dataset.videos.split == split]
        return {video: self.entries[video].name.partition(KEY_SEPARATOR)[0] for video in videos}

    def require_unseen(self, seen: Collection[str], split: str, who: str) -> None:
        """Raise if a held-out split has a video in `seen`, the content ids that the model `who` was trained on.

        A video that is also in this dataset's own training split is allowed here, because the splitting code deals with
        duplicates inside a dataset.
        """
        leaked = set(seen) - set(self.content_ids("train").values()) if split != "train" else set()
        if videos := [video for video, content_id in self.content_ids(split).items() if content_id in leaked]:
            raise UserError(
                f"{who} was trained on {len(videos)} of the {split} videos, such as {videos[0]}, so scores on that "
                "split would be too high. Use a model that has not seen these videos, or take them out of the split."
            )

    def training_content_ids(
        self, splits: Collection[str], extras: Iterable[PreparedDataset], earlier: Collection[str], who: str
    ) -> tuple[str, ...]:
        """Return the content ids of all that a new model is trained on, for its card.

        The model trains on `splits` and on the training splits of `extras`. It starts from the model `who`, which was
        trained on `earlier` and must not have seen a held-out video.
        """
        for split in ("val", "test"):
            if split not in splits:
                self.require_unseen(earlier, split, who)
        videos = [self.content_ids(split) for split in splits] + [extra.content_ids("train") for extra in extras]
        return tuple(sorted(set(earlier).union(*(ids.values() for ids in videos))))

    def require_disjoint(self, extra: PreparedDataset, name: str) -> None:
        """Raise if the extra dataset `name` trains on a video that this dataset holds out."""
        held_out = {content_id for split in ("val", "test") for content_id in self.content_ids(split).values()}
        if shared := [video for video, content_id in extra.content_ids("train").items() if content_id in held_out]:
            raise UserError(
                f"The dataset {name} would train on {shared[0]}, which the main dataset holds out for validation or "
                "testing. Take that video out of one of the two datasets."
            )

    def save(self, folder: Path) -> None:
        """Write the dataset, and the name of each video's entry in the clip store."""
        keys = {video: entry.name for video, entry in self.entries.items()}
        self.dataset.save(folder)
        (folder / STORE_KEYS).write_text(json.dumps(keys, indent=2))

    @classmethod
    def load(cls, folder: Path, store: StoragePath) -> PreparedDataset:
        """Read what `save` wrote, given the root of the clip store."""
        keys = json.loads((folder / STORE_KEYS).read_text())
        return cls(Dataset.load(folder), {video: store / key for video, key in keys.items()})


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_bytes())
        if fields.get("format_version") != 1:
            check_format_version(fields.get("format_version"), FORMAT_VERSION, path)
        return Manifest.model_validate(fields)
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, ValidationError) as error:
        raise UserError(f"{path} is not a valid manifest: {error}") from error


def _read_table(path: Path) -> pd.DataFrame:
    try:
        return to_frame(pq.ParquetFile(path).read())
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"{path} is missing or is not a Parquet table: {error}") from error
