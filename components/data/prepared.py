"""A checked dataset, with its splits chosen and its videos in the clip store."""

import json
from dataclasses import dataclass
from pathlib import Path

from actorlab.components.data.dataset import Dataset

STORE_KEYS = "store.json"


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    entries: dict[str, Path]  # each video's place in the store

    def identities(self, split: str) -> dict[str, str]:
        """The videos of a split, each with a name for its content."""
        return {
            video: self.entries[video].name for video in self.dataset.videos.video[self.dataset.videos.split == split]
        }

    def save(self, folder: Path) -> None:
        keys = {video: entry.name for video, entry in self.entries.items()}
        self.dataset.save(folder)
        (folder / STORE_KEYS).write_text(json.dumps(keys, indent=2))

    @classmethod
    def load(cls, folder: Path, store: Path) -> "Prepared":
        keys = json.loads((folder / STORE_KEYS).read_text())
        return cls(Dataset.load(folder), {video: store / key for video, key in keys.items()})
