"""A checked dataset, with its splits chosen and its videos in the clip store."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from actorlab.core.errors import UserError
from actorlab.core.places import Place
from actorlab.data.dataset import Dataset
from actorlab.video.ingest import KEY_JOINT

STORE_KEYS = "store.json"


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    entries: dict[str, Place]  # each video's place in the store

    def identities(self, split: str) -> dict[str, str]:
        """The videos of a split, each with a name for its content, whatever the store's settings."""
        videos = self.dataset.videos.video[self.dataset.videos.split == split]
        return {video: self.entries[video].name.partition(KEY_JOINT)[0] for video in videos}

    def require_unseen(self, seen: Collection[str], split: str, who: str) -> None:
        """`seen` has the identities that `who` was trained on. A copy inside this dataset is the dataset's affair."""
        leaked = set(seen) - set(self.identities("train").values()) if split != "train" else set()
        if videos := [video for video, identity in self.identities(split).items() if identity in leaked]:
            raise UserError(f"{who} was trained on {len(videos)} of the {split} videos, such as {videos[0]}.")

    def seen_after_training(
        self, splits: Collection[str], extras: Iterable[Prepared], earlier: Collection[str], who: str
    ) -> tuple[str, ...]:
        """The identities for a new model's card. It starts from `who`, which was trained on `earlier`."""
        for split in ("val", "test"):
            if split not in splits:
                self.require_unseen(earlier, split, who)
        videos = [self.identities(split) for split in splits] + [extra.identities("train") for extra in extras]
        return tuple(sorted(set(earlier).union(*(identities.values() for identities in videos))))

    def require_apart(self, extra: Prepared, name: str) -> None:
        held_out = {identity for split in ("val", "test") for identity in self.identities(split).values()}
        if shared := [video for video, identity in extra.identities("train").items() if identity in held_out]:
            raise UserError(f"The dataset {name} would train on {shared[0]}, which the main dataset holds out.")

    def save(self, folder: Path) -> None:
        keys = {video: entry.name for video, entry in self.entries.items()}
        self.dataset.save(folder)
        (folder / STORE_KEYS).write_text(json.dumps(keys, indent=2))

    @classmethod
    def load(cls, folder: Path, store: Place) -> Prepared:
        keys = json.loads((folder / STORE_KEYS).read_text())
        return cls(Dataset.load(folder), {video: store / key for video, key in keys.items()})
