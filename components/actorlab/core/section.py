"""The base class of settings sections and stored cards, and the fingerprint that names results after them."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
)
from pydantic_core import PydanticCustomError

FINGERPRINT = "fingerprint"  # the context in which a section is serialized to be hashed


class Section(BaseModel):
    """A frozen pydantic model that rejects unknown keys, NaN, infinity, and booleans given for numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)
    # Fields that version 0.1 lacked. A fingerprint omits them at their defaults, so its results are still found.
    added_later: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: Any, info: SerializationInfo) -> Any:
        fields = serialize(self)
        for name in self.added_later if info.context == FINGERPRINT else ():
            if getattr(self, name) == type(self).model_fields[name].default:
                del fields[name]
        return fields

    @field_validator("*", mode="wrap")
    @classmethod
    def _booleans_are_not_numbers(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Reject `true` for a number. pydantic's strict mode would do that, but it also rejects lists for tuples."""
        value = validate(given)
        if _took_boolean_for_number(given, value):
            raise PydanticCustomError("number_type", "Input should be a number")
        return value


def _took_boolean_for_number(given: Any, value: Any) -> bool:
    if isinstance(given, Mapping) and isinstance(value, Mapping):
        return _took_boolean_for_number([*given.values()], [*value.values()])
    if isinstance(given, list | tuple) and isinstance(value, list | tuple):
        return any(_took_boolean_for_number(*pair) for pair in zip(given, value, strict=False))
    return isinstance(given, bool) and not isinstance(value, bool)


def as_sequence(value: object) -> object:
    """Let a setting that is a list be written as its only item. This is a pydantic `BeforeValidator`."""
    return value if isinstance(value, list | tuple) else (value,)


def fingerprint(*parts: object) -> str:
    """Hash sections and JSON values to 24 hexadecimal digits. Stored results are found by it, so it must not change."""
    text = json.dumps(
        parts, sort_keys=True, default=lambda section: section.model_dump(mode="json", context=FINGERPRINT)
    )
    return hashlib.sha256(text.encode()).hexdigest()[:24]
