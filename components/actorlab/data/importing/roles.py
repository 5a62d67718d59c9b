"""Which of a file's labels are people, ignore regions, actions and other objects."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from actorlab.core.errors import UserError
from actorlab.data.importing.labels import ParsedLabels
from actorlab.data.tables import flatten_names, gather_names

PERSON = re.compile(
    r"(person|pedestrian|ped|human|actor|player|worker|adult|kid|boy|girl)s?|(wo)?m[ae]n|child(ren)?", re.IGNORECASE
)
REGION = re.compile(r"ignored?|crowd|people|distractor|reflection|static.person|person.on.vehicle", re.IGNORECASE)
# Things that cannot be the name of an action. Words that can, such as phone, bike and smoke, are left out on purpose.
OBJECT = re.compile(
    r"(vehicle|car|truck|van|bus|taxi|tram|trailer|tractor|forklift|bicycle|motorcycle|motorbike|scooter|airplane"
    r"|aeroplane|boat|stroller|trolley|cart|wheelchair|traffic.?(light|sign|cone)|stop.sign|licen[cs]e.plate"
    r"|fire.hydrant|parking.meter|animal|bird|cat|dog|horse|sheep|cow|elephant|zebra|giraffe|head|face|hand"
    r"|helmet|hard.?hat|hat|(safety.)?vest|glove|backpack|handbag|bag|suitcase|luggage|umbrella|(sports.)?ball"
    r"|racket|bottle|cup|knife|gun|pistol|weapon|bench|chair|couch|sofa|bed|(dining.)?table|desk|door|window"
    r"|ladder|pallet|tree|potted.plant|tv|laptop|keyboard|object|obstacle|occluder)(e?s)?",
    re.IGNORECASE,
)
MANY_OBJECTS = 5  # a list of labels with this many of them is one of objects, whatever its other words are
FROM_LABELS, NO_ACTIONS = "label", "none"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelOptions:
    """What the user says of the labels, in the same way for every format."""

    people: Sequence[str] = ()
    ignore: Sequence[str] = ()
    actions: Sequence[str] = ()  # attributes, FROM_LABELS or NO_ACTIONS
    rename: Mapping[str, str] = field(default_factory=dict)

    @property
    def attributes(self) -> list[str]:
        return [name for name in self.actions if name not in (FROM_LABELS, NO_ACTIONS)]

    @property
    def renamed_to_person(self) -> list[str]:
        return [old for old, new in self.rename.items() if new.lower() == "person"]

    def means_person(self, label: str) -> bool:
        """Whether the label says that a box is a person, and nothing more."""
        return bool(PERSON.fullmatch(label)) or label in self.renamed_to_person

    def may_be_person(self, label: str) -> bool:
        if label in self.people or label in self.renamed_to_person:
            return True
        return not (self.people or label in self.ignore or OBJECT.fullmatch(label) or REGION.fullmatch(label))


@dataclass(frozen=True)
class Roles:
    people: list[str]
    regions: list[str]
    classes: list[str]  # those of `people` that name an action

    def keeps(self, label: str) -> bool:
        return label in self.people or label in self.regions

    def actions_of(self, label: str) -> list[str] | None:
        """None where the labels hold no actions. Where some do, a plain person is doing none of them."""
        return [label] * (label in self.classes) if self.classes and label in self.people else None


def choose_roles(
    counts: Mapping[str, int],
    asked: LabelOptions,
    source: Path,
    *,
    people: Collection[str] | None = None,
    regions: Collection[str] = (),
    are_actions: bool | None = None,
    noun: str = "boxes",
) -> Roles:
    """Give each label its role, and report the boxes that are left out. `counts` has the boxes of each label.

    `people` and `regions` are the labels that the format itself gives those roles, and `are_actions` says whether its
    labels name actions. Where these are None, the labels' names decide, and the user is asked if they cannot.
    """
    labels = list(counts)
    for option, names in (("people", asked.people), ("ignore", asked.ignore), ("rename", asked.renamed_to_person)):
        if unknown := [name for name in names if name not in counts]:
            raise UserError(f"--{option} names {unknown}, but the labels in {source} are {labels}.")
    if both := [name for name in asked.people if name in asked.ignore]:
        raise UserError(f"Both --people and --ignore name {both}. Give each label to one of them.")
    if FROM_LABELS in asked.actions or NO_ACTIONS in asked.actions:
        are_actions = FROM_LABELS in asked.actions

    kept = [name for name in labels if asked.may_be_person(name)]
    if people is not None and not asked.people:
        kept = [name for name in labels if name in {*people, *asked.renamed_to_person} and name not in asked.ignore]
    elif not asked.people and not are_actions:
        kept = _people_by_name(kept, counts, asked, source)
    if not kept and "people" not in map(str.lower, asked.ignore):  # it means a crowd only beside single persons
        kept = [name for name in labels if name.lower() == "people"]
    classes = [name for name in kept if not asked.means_person(name) and name.lower() != "people"]
    # One label that all the people have is another word for person.
    if are_actions is False or (are_actions is None and len(asked.people) == len(kept) == 1):
        classes = []
    elif classes and are_actions is None:
        log.info("These labels are read as actions, unless you give `--actions none`: %s.", ", ".join(classes))

    ignored = [name for name in labels if name in asked.ignore or name in regions or REGION.fullmatch(name)]
    roles = Roles(kept, [name for name in ignored if name not in kept], classes)
    left_out = {f"{noun} labelled {name or 'nothing'}": n for name, n in counts.items() if not roles.keeps(name)}
    report_unused(left_out, "If some are people, give --people for each label that is.")
    return roles


def _people_by_name(possible: list[str], counts: Mapping[str, int], asked: LabelOptions, source: Path) -> list[str]:
    """Beside `person`, a label such as `fall` or `kiosk` may be a person's action or another object."""
    persons = [name for name in possible if asked.means_person(name)]
    unclear = [name for name in possible if name not in persons and counts[name]]
    of_objects = is_list_of_objects(counts)
    if not persons and not of_objects:
        return possible
    if persons and (of_objects or not unclear):
        return persons
    only_persons = f" If they are other objects, import with `{_as_options(persons)}`." if persons else ""
    raise UserError(
        f"It is not clear whether the labels {unclear} in {source} are people.{only_persons} If they are people doing "
        f"those actions, import with `{_as_options([*persons, *unclear])}`."
    )


def is_list_of_objects(labels: Iterable[str]) -> bool:
    return sum(bool(OBJECT.fullmatch(name)) for name in labels) >= MANY_OBJECTS


def _as_options(people: Iterable[str]) -> str:
    return " ".join(f"--people {shlex.quote(name)}" for name in people)


def people_only(labels: ParsedLabels, asked: LabelOptions, source: Path) -> ParsedLabels:
    """For a format whose labels are actions: without the boxes and classes that turn out to be other objects."""
    rows, names = flatten_names(labels.boxes.actions)
    used = names.value_counts()
    counts = {name: int(used.get(name, 0)) for name in labels.classes}
    roles = choose_roles(counts, asked, source, are_actions=True)
    if roles.classes == list(labels.classes):
        return labels

    def has_any(wanted: Collection[str]) -> np.ndarray:
        return np.bincount(rows[names.isin(wanted)], minlength=len(labels.boxes)) > 0

    person = has_any(roles.people) | ~has_any(counts)
    numbers = names.set_categories(roles.classes).codes
    unlabelled = labels.boxes.actions.isna().to_numpy() | (not roles.classes)
    actions = gather_names(rows[numbers >= 0], numbers[numbers >= 0], roles.classes, unlabelled)
    boxes = labels.boxes.assign(actions=actions.array, ignore=labels.boxes.get("ignore", False) | ~person)
    classes = {name: labels.classes[name] for name in roles.classes}
    return replace(labels, boxes=boxes[person | has_any(roles.regions)], classes=classes)


def report_unused(counts: Mapping[str, int], advice: str = "") -> None:
    """Name and count what a file holds and the dataset will not."""
    if parts := [f"{what} ({count:,})" for what, count in counts.items() if count]:
        log.warning("%s", f"Left out: {', '.join(parts)}. {advice}".strip())


# JOINED: How the labels and attributes of a labelling tool become people and classes.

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
