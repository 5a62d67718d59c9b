"""Decides what a file's labels and attributes mean: people, ignore regions, actions or other objects."""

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
MIN_OBJECT_LABELS = 5  # with this many objects among the labels, the unknown labels are taken for objects too
FROM_LABELS, NO_ACTIONS = "label", "none"  # special values of --actions

YES, NO = {"true", "yes"}, {"false", "no"}
UNSET = {"", "__undefined__"}
ACTION_ATTRIBUTE = re.compile(r"action(s|.ids?)?|activit(y|ies)|behaviou?rs?", re.IGNORECASE)
# Attributes that describe the box, and not what its person does.
BOX_ATTRIBUTE = re.compile(
    r"(is.?)?(occlu(ded|sion)|truncat(ed|ion)|difficult|crowd|ignored?|visib(le|ility)|blurr(ed|y)|keyframe|outside)",
    re.IGNORECASE,
)
AttributeValues = dict[str, list[str]]  # the possible values of each attribute

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelOptions:
    """The options --people, --ignore, --actions and --rename, which mean the same for every format."""

    people: Sequence[str] = ()
    ignore: Sequence[str] = ()
    actions: Sequence[str] = ()  # attributes, FROM_LABELS or NO_ACTIONS
    rename: Mapping[str, str] = field(default_factory=dict)

    @property
    def attributes(self) -> list[str]:
        """The attributes that --actions names."""
        return [name for name in self.actions if name not in (FROM_LABELS, NO_ACTIONS)]

    @property
    def renamed_to_person(self) -> list[str]:
        """The labels that --rename turns into `person`."""
        return [old for old, new in self.rename.items() if new.lower() == "person"]

    def means_person(self, label: str) -> bool:
        """Return whether the label says that a box is a person, and nothing more."""
        return bool(PERSON.fullmatch(label)) or label in self.renamed_to_person

    def may_be_person(self, label: str) -> bool:
        """Return whether neither the options nor the label's name rule out that its boxes are people."""
        if label in self.people or label in self.renamed_to_person:
            return True
        return not (self.people or label in self.ignore or OBJECT.fullmatch(label) or REGION.fullmatch(label))


@dataclass(frozen=True)
class LabelRoles:
    """The labels whose boxes are people, and those whose boxes are ignore regions. Other boxes are left out."""

    people: list[str]
    regions: list[str]
    classes: list[str]  # those of `people` that name an action

    def keeps(self, label: str) -> bool:
        """Return whether boxes with this label are imported."""
        return label in self.people or label in self.regions

    def actions_of(self, label: str) -> list[str] | None:
        """Return the actions that a label names, or None if the labels hold no actions.

        Where some labels are actions, a plain person is doing none of them.
        """
        return [label] * (label in self.classes) if self.classes and label in self.people else None


def choose_roles(
    counts: Mapping[str, int],
    options: LabelOptions,
    source: Path,
    *,
    people: Collection[str] | None = None,
    regions: Collection[str] = (),
    are_actions: bool | None = None,
    noun: str = "boxes",
) -> LabelRoles:
    """Give each label its role, and report the boxes that are left out. `counts` has the boxes of each label.

    `people` and `regions` are the labels that the format itself gives those roles, and `are_actions` says whether its
    labels name actions. Where these are None, the labels' names decide. If they cannot, an error asks the user.
    """
    labels = list(counts)
    for option, names in (
        ("people", options.people),
        ("ignore", options.ignore),
        ("rename", options.renamed_to_person),
    ):
        if unknown := [name for name in names if name not in counts]:
            raise UserError(f"--{option} names {unknown}, but the labels in {source} are {labels}.")
    if both := [name for name in options.people if name in options.ignore]:
        raise UserError(f"Both --people and --ignore name {both}. Give each label to one of them.")
    if FROM_LABELS in options.actions or NO_ACTIONS in options.actions:
        are_actions = FROM_LABELS in options.actions

    kept = [name for name in labels if options.may_be_person(name)]
    if people is not None and not options.people:
        kept = [name for name in labels if name in {*people, *options.renamed_to_person} and name not in options.ignore]
    elif not options.people and not are_actions:
        kept = _people_by_name(kept, counts, options, source)
    if not kept and "people" not in map(str.lower, options.ignore):  # `people` is a crowd only beside `person`
        kept = [name for name in labels if name.lower() == "people"]
    classes = [name for name in kept if not options.means_person(name) and name.lower() != "people"]
    # One label that all the people have is another word for person.
    if are_actions is False or (are_actions is None and len(options.people) == len(kept) == 1):
        classes = []
    elif classes and are_actions is None:
        log.info("These labels are read as actions, unless you give `--actions none`: %s.", ", ".join(classes))

    ignored = [name for name in labels if name in options.ignore or name in regions or REGION.fullmatch(name)]
    roles = LabelRoles(kept, [name for name in ignored if name not in kept], classes)
    left_out = {f"{noun} labelled {name or 'nothing'}": n for name, n in counts.items() if not roles.keeps(name)}
    report_unused(left_out, "If some of these are people, give --people for each such label.")
    return roles


def keep_people(labels: ParsedLabels, options: LabelOptions, source: Path) -> ParsedLabels:
    """For a format whose labels are actions, remove the boxes and classes that turn out to be other objects."""
    rows, names = flatten_names(labels.boxes.actions)
    used = names.value_counts()
    counts = {name: int(used.get(name, 0)) for name in labels.classes}
    roles = choose_roles(counts, options, source, are_actions=True)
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


def is_object_vocabulary(labels: Iterable[str]) -> bool:
    """Return whether the labels are a list of kinds of object, as COCO's are."""
    return sum(bool(OBJECT.fullmatch(name)) for name in labels) >= MIN_OBJECT_LABELS


def report_unused(counts: Mapping[str, int], advice: str = "") -> None:
    """Warn of what a file holds and the dataset will not, given a count for each description."""
    if parts := [f"{what} ({count:,})" for what, count in counts.items() if count]:
        log.warning("%s", f"Left out: {', '.join(parts)}. {advice}".strip())


class ActionMapper:
    """Maps a box's label and attributes to its role and its actions.

    `counts` has the boxes of each label, and `values_of` the attributes of each. With `are_categories`, as in COCO, the
    labels are kinds of object unless the user says otherwise, and only an attribute's name shows that it holds actions.
    """

    def __init__(
        self,
        counts: Mapping[str, int],
        values_of: Mapping[str, AttributeValues],
        options: LabelOptions,
        source: Path,
        are_categories: bool = False,
    ) -> None:
        possible = [label for label in counts if options.may_be_person(label)]
        self.chosen = choose_attributes(options, _values_of_labels(values_of, possible), source)
        if not self.chosen and not options.actions and not are_categories:
            self.chosen = _checkbox_attributes(possible, values_of, options, source)

        persons = [name for name in possible if options.means_person(name)]
        with_attributes = [name for name in possible if values_of.get(name, {}).keys() & self.chosen]
        by_name = FROM_LABELS in options.actions or not (self.chosen or are_categories)
        self.roles = choose_roles(
            counts,
            options,
            source,
            people=None if by_name else persons + with_attributes,
            are_actions=False if self.chosen else None,
        )
        of_people = _values_of_labels(values_of, self.roles.people)
        self._attribute_classes = AttributeClasses({name: of_people[name] for name in self.chosen if name in of_people})
        self.classes = list(dict.fromkeys(self.roles.classes + self._attribute_classes.classes))
        self.exclusive = len(self.chosen) + bool(self.roles.classes) <= 1 and not self._attribute_classes.booleans

    def actions_of(self, label: str, attributes: Iterable[tuple[str, str]]) -> list[str] | None:
        """Return a box's actions, or None if they were not labelled. Raise KeyError for an undeclared value."""
        given = [(name, value) for name, value in attributes if name in self.chosen and value not in UNSET]
        from_label = self.roles.actions_of(label)
        if not given or label not in self.roles.people:
            return from_label
        return list(dict.fromkeys((from_label or []) + self._attribute_classes.classes_of(given)))

    def report_unused(self, counts: Mapping[tuple[str, str, str], int]) -> None:
        """Warn of people's attributes that are not read, given the count of each (label, attribute, value)."""
        uses: Counter[str] = Counter()
        for (label, name, _), count in counts.items():
            uses[name] += count * (label in self.roles.people)
        report_unused_attributes(uses, self.chosen)


class AttributeClasses:
    """The classes that attributes stand for.

    A yes-or-no attribute is one class. Any other has a class for each value, which is prefixed with the attribute's
    name if two attributes share that value.
    """

    def __init__(self, values_of: Mapping[str, Sequence[str]]) -> None:
        self.booleans = {name for name, values in values_of.items() if is_boolean(values)}
        shared = Counter(value for values in values_of.values() for value in set(values))
        self._classes: dict[tuple[str, str], str | None] = {}
        for name, values in values_of.items():
            if name in self.booleans:
                self._classes |= {(name, value): name if value in YES else None for value in YES | NO}
            else:
                self._classes |= {(name, value): f"{name}: {value}" if shared[value] > 1 else value for value in values}
        self.classes = list(dict.fromkeys(filter(None, self._classes.values())))

    def classes_of(self, attributes: Iterable[tuple[str, str]]) -> list[str]:
        """Return the classes of these (attribute, value) pairs. Raise KeyError for a value that is not declared."""
        meant = (self._classes[name, value.lower() if name in self.booleans else value] for name, value in attributes)
        return list(dict.fromkeys(filter(None, meant)))


def choose_attributes(options: LabelOptions, present: Iterable[str], source: Path) -> list[str]:
    """Return the attributes that --actions names or, without it, those with a name such as `action`."""
    present = list(present)
    if unknown := [name for name in options.attributes if name not in present]:
        raise UserError(f"--actions names {unknown}, but the attributes in {source} are {present}.")
    return options.attributes if options.actions else list(filter(ACTION_ATTRIBUTE.fullmatch, present))


def report_unused_attributes(counts: Mapping[str, int], chosen: Iterable[str]) -> None:
    """Warn of the attributes that were not chosen, given the number of boxes on which each is set."""
    unused = {f"values of the attribute {name}": count for name, count in counts.items() if name not in chosen}
    report_unused(unused, "Give --actions for each attribute that holds actions.")


def is_boolean(values: Iterable[str]) -> bool:
    """Return whether an attribute's values are all yes or no."""
    return {value.lower() for value in values} <= YES | NO


def _people_by_name(possible: list[str], counts: Mapping[str, int], options: LabelOptions, source: Path) -> list[str]:
    """Choose the people by their labels' names. Beside `person`, a word such as `fall` or `kiosk` is ambiguous."""
    persons = [name for name in possible if options.means_person(name)]
    unclear = [name for name in possible if name not in persons and counts[name]]
    of_objects = is_object_vocabulary(counts)
    if not persons and not of_objects:
        return possible
    if persons and (of_objects or not unclear):
        return persons
    only_persons = f" If they are other objects, import with `{_as_options(persons)}`." if persons else ""
    raise UserError(
        f"It is not clear whether the labels {unclear} in {source} are people.{only_persons} If they are people doing "
        f"those actions, import with `{_as_options([*persons, *unclear])}`."
    )


def _as_options(people: Iterable[str]) -> str:
    return " ".join(f"--people {shlex.quote(name)}" for name in people)


def _values_of_labels(values_of: Mapping[str, AttributeValues], labels: Iterable[str]) -> AttributeValues:
    joined: AttributeValues = {}
    for label in labels:
        for name, values in values_of.get(label, {}).items():
            joined[name] = list(dict.fromkeys(joined.get(name, []) + values))
    return joined


def _checkbox_attributes(
    labels: list[str], values_of: Mapping[str, AttributeValues], options: LabelOptions, source: Path
) -> list[str]:
    """Return a person's checkboxes as the actions.

    Raise if the labels or a list of choices may be the actions instead.
    """
    persons = [label for label in labels if options.means_person(label) or list(options.people) == [label]]
    choices = {
        n: values
        for n, values in _values_of_labels(values_of, persons or labels).items()
        if not BOX_ATTRIBUTE.fullmatch(n)
    }
    booleans = [name for name, values in choices.items() if is_boolean(values)]
    labels_may_be_actions = not persons or (bool(options.people) and persons != labels)
    if not (booleans if labels_may_be_actions else choices):
        return []
    if booleans and not labels_may_be_actions:
        return booleans
    raise UserError(
        f"It is not clear where the actions are in {source}. Give --actions for each of the attributes "
        f"{list(choices)} that holds actions, and `--actions {FROM_LABELS}` if the labels {labels} are actions. If "
        f"there are no actions, import with `--actions {NO_ACTIONS}`."
    )
