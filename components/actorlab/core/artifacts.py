"""TODO: say what this module holds."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from actorlab.core.errors import UserError, check_format_version
from actorlab.core.section import Section, fingerprint


def read_card[Card: Section](kind: type[Card], path: Path) -> Card:
    """`kind` has a `format_version`, whose default is the one that this release reads."""
    try:
        fields = json.loads(path.read_bytes())
        check_format_version(fields.get("format_version"), kind.model_fields["format_version"].default, path.parent)
        return kind.model_validate(fields)
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, ValidationError) as error:
        raise UserError(f"{path} is not a valid card: {error}") from error


def content_hash(path: Path) -> str:
    """Of a file, or of the files directly in a model's folder but for notes."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and file.suffix not in (".txt", ".md"))
    return fingerprint([_file_hash(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])


@lru_cache
def _file_hash(path: Path, *_signs_of_change: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
