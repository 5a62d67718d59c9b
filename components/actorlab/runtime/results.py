"""A stage's result: a folder that says what it was made from and when, with a copy in storage for other machines."""

import os
from pathlib import Path

from actorlab.core.atomic import atomic_write
from actorlab.core.paths import RemotePath

KEY_FILE = "made-from.txt"


def mark(folder: Path, key: str) -> None:
    (folder / KEY_FILE).write_text(key + "\n")


def is_made_from(folder: Path, key: str) -> bool:
    return (folder / KEY_FILE).is_file() and (folder / KEY_FILE).read_text().strip() == key


def made_at(folder: Path) -> float:
    return (folder / KEY_FILE).stat().st_mtime


def date(folder: Path, seconds: float) -> None:
    os.utime(folder / KEY_FILE, (seconds, seconds))


def publish(folder: Path, place: RemotePath) -> None:
    place.upload(folder)
    date(folder, place.modified_time() or 0)  # by the storage's clock, so that it is never older than its own copy


def fetch_if_newer(place: RemotePath, destination: Path, than: Path | None) -> Path | None:
    if (written_at := place.modified_time()) is None or (than and written_at <= made_at(than)):
        return None
    with atomic_write(destination) as draft:
        place.download(draft)
        date(draft, written_at)
    return destination
