"""How the attributes of a labelling tool become classes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from actorlab.components.errors import UserError

YES, NO = {"true", "yes"}, {"false", "no"}


def choose_attributes(asked: Sequence[str], present: Iterable[str], source: Path) -> list[str]:
    """The attributes that the user names, or else those called action or the like; or none."""
    present = list(present)
    if unknown := [name for name in asked if name not in present]:
        raise UserError(f"--actions names {unknown}, but the attributes in {source} are {present}.")
    return list(asked) or [name for name in present if re.fullmatch(r"actions?|activit(y|ies)", name, re.IGNORECASE)]


def is_switch(values: Iterable[str]) -> bool:
    return {value.lower() for value in values} <= YES | NO


class Meanings:
    """A yes-or-no attribute is one class. Any other has a class for each value, qualified if two share it."""

    def __init__(self, options: Mapping[str, Sequence[str]]) -> None:
        self.switches = {name for name, values in options.items() if is_switch(values)}
        shared = Counter(value for values in options.values() for value in set(values))
        self._classes: dict[tuple[str, str], str | None] = {}
        for name, values in options.items():
            if name in self.switches:
                self._classes |= {(name, value): name if value in YES else None for value in YES | NO}
            else:
                self._classes |= {(name, one): f"{name}: {one}" if shared[one] > 1 else one for one in values}
        self.classes = list(dict.fromkeys(filter(None, self._classes.values())))

    def of(self, answers: Iterable[tuple[str, str]]) -> list[str]:
        """The classes that these attributes and values mean. Raises KeyError for a value that is not an option."""
        meant = (self._classes[name, value.lower() if name in self.switches else value] for name, value in answers)
        return list(dict.fromkeys(filter(None, meant)))
