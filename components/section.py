"""The base of every settings section."""

import hashlib
import json

from pydantic import BaseModel, ConfigDict

FINGERPRINT = "fingerprint"  # the context in which a section is serialized to be hashed


class Section(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


def fingerprint(*parts: object) -> str:
    """A short name for whatever is made from these sections and JSON values."""
    text = json.dumps(
        parts, sort_keys=True, default=lambda section: section.model_dump(mode="json", context=FINGERPRINT)
    )
    return hashlib.sha256(text.encode()).hexdigest()[:24]
