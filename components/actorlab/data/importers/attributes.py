"""How the labels and attributes of a labelling tool become people and classes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from actorlab.core.errors import UserError
from actorlab.data.importers.roles import (
    FROM_LABELS,
    NO_ACTIONS,
    LabelOptions,
    choose_roles,
    report_unused,
)

YES, NO = {"true", "yes"}, {"false", "no"}
UNSET = {"", "__undefined__"}
HOLDS_ACTIONS = re.compile(r"action(s|.ids?)?|activit(y|ies)|behaviou?rs?", re.IGNORECASE)
# Attributes that describe the box, and not what its person does.
ABOUT_THE_BOX = re.compile(
    r"(is.?)?(occlu(ded|sion)|truncat(ed|ion)|difficult|crowd|ignored?|visib(le|ility)|blurr(ed|y)|keyframe|outside)",
    re.IGNORECASE,
)
Options = dict[str, list[str]]  # the values of each attribute


def choose_attributes(asked: LabelOptions, present: Iterable[str], source: Path) -> list[str]:
    """The attributes that the user names, or else those called action or the like; or none."""
    present = list(present)
    if unknown := [name for name in asked.attributes if name not in present]:
        raise UserError(f"--actions names {unknown}, but the attributes in {source} are {present}.")
    return asked.attributes if asked.actions else list(filter(HOLDS_ACTIONS.fullmatch, present))


def is_switch(values: Iterable[str]) -> bool:
    return {value.lower() for value in values} <= YES | NO


def report_attributes(counts: Mapping[str, int], chosen: Iterable[str]) -> None:
    """`counts` has the number of boxes on which each attribute is set."""
    unused = {f"values of the attribute {name}": count for name, count in counts.items() if name not in chosen}
    report_unused(unused, "Give --actions for each attribute that holds actions.")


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


class Actions:
    """The roles and actions of boxes that have a label and attributes.

    `counts` has the boxes of each label, and `options` the attributes of each. With `are_categories`, as in COCO,
    the labels are kinds of object unless the user says otherwise, and only an attribute's name shows that it holds
    actions.
    """

    def __init__(
        self,
        counts: Mapping[str, int],
        options: Mapping[str, Options],
        asked: LabelOptions,
        source: Path,
        are_categories: bool = False,
    ) -> None:
        possible = [label for label in counts if asked.may_be_person(label)]
        self.chosen = choose_attributes(asked, _joined(options, possible), source)
        if not self.chosen and not asked.actions and not are_categories:
            self.chosen = _checkboxes(possible, options, asked, source)

        persons = [name for name in possible if asked.means_person(name)]
        carriers = [name for name in possible if options.get(name, {}).keys() & self.chosen]
        by_name = FROM_LABELS in asked.actions or not (self.chosen or are_categories)
        self.roles = choose_roles(
            counts,
            asked,
            source,
            people=None if by_name else persons + carriers,
            are_actions=False if self.chosen else None,
        )
        of_people = _joined(options, self.roles.people)
        self._meanings = Meanings({name: of_people[name] for name in self.chosen if name in of_people})
        self.classes = list(dict.fromkeys(self.roles.classes + self._meanings.classes))
        self.exclusive = len(self.chosen) + bool(self.roles.classes) <= 1 and not self._meanings.switches

    def of(self, label: str, attributes: Iterable[tuple[str, str]]) -> list[str] | None:
        """None for someone whose actions were not labelled. Raises KeyError for a value that is not declared."""
        answers = [(name, value) for name, value in attributes if name in self.chosen and value not in UNSET]
        from_label = self.roles.actions_of(label)
        if not answers or label not in self.roles.people:
            return from_label
        return list(dict.fromkeys((from_label or []) + self._meanings.of(answers)))


def _joined(options: Mapping[str, Options], labels: Iterable[str]) -> Options:
    joined: Options = {}
    for label in labels:
        for name, values in options.get(label, {}).items():
            joined[name] = list(dict.fromkeys(joined.get(name, []) + values))
    return joined


def _checkboxes(labels: list[str], options: Mapping[str, Options], asked: LabelOptions, source: Path) -> list[str]:
    """A person's checkboxes are actions. Where the labels or a list of choices may be instead, the user is asked."""
    persons = [label for label in labels if asked.means_person(label) or list(asked.people) == [label]]
    choices = {n: values for n, values in _joined(options, persons or labels).items() if not ABOUT_THE_BOX.fullmatch(n)}
    switches = [name for name, values in choices.items() if is_switch(values)]
    labels_may_be_actions = not persons or (bool(asked.people) and persons != labels)
    if not (switches if labels_may_be_actions else choices):
        return []
    if switches and not labels_may_be_actions:
        return switches
    raise UserError(
        f"It is not clear where the actions are in {source}. Give --actions for each attribute that holds them, out "
        f"of {list(choices)}, and `--actions {FROM_LABELS}` if its labels do, {labels}. If it has no actions, import "
        f"with `--actions {NO_ACTIONS}`."
    )
