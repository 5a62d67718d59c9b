"""Reading and writing the JSON cards that describe stored results, and hashing files by their content."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from actorlab.core.errors import UserError, check_format_version
from actorlab.core.section import Section, fingerprint


def read_card[Card: Section](kind: type[Card], path: Path) -> Card:
    """Read and validate a card.

    The class `kind` must have a `format_version` field, whose default is the version that this release reads.
    """
    try:
        fields = json.loads(path.read_bytes())
        check_format_version(fields.get("format_version"), kind.model_fields["format_version"].default, path.parent)
        return kind.model_validate(fields)
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, ValidationError) as error:
        raise UserError(f"{path} is not a valid card: {error}") from error


def write_card(card: Section, path: Path) -> None:
    """Write a card as indented JSON."""
    path.write_text(card.model_dump_json(indent=2), encoding="utf-8")


def content_hash(path: Path) -> str:
    """Hash a file, or the files directly inside a folder. A folder's `.txt` and `.md` notes are left out."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and file.suffix not in (".txt", ".md"))
    return fingerprint([_file_hash(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])


@lru_cache
def _file_hash(path: Path, *_size_and_mtime: int) -> str:
    """Hash one file. Its size and modification time are passed only as part of the cache key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
