"""The labels and attributes of CVAT exports."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from actorlab.data.importers.attributes import HOLDS_ACTIONS, UNSET, Actions, Options, report_attributes
from actorlab.data.importers.roles import LabelOptions

OLD_SPELLING = re.compile(r"[@~](\w+)=([^:]+):(.*)", re.DOTALL)  # ~select=action:standing,walking


def shapes_in(root: Element) -> Iterator[tuple[str, Element]]:
    """Each visible shape or tag of an export, with its label."""
    for parent in root:
        for shape in parent if parent.tag in ("track", "image") else ():
            if shape.tag != "attribute" and not is_outside(shape):
                yield (parent if parent.tag == "track" else shape).get("label", "").strip(), shape


def is_outside(shape: Element) -> bool:
    """A skeleton is out of view when all of its points are."""
    points = shape.findall("points")
    return shape.get("outside") == "1" or (bool(points) and all(map(is_outside, points)))


def attributes_of(element: Element) -> dict[str, str]:
    return {one.get("name", "").strip(): (one.text or "").strip() for one in element.iterfind("attribute")}


def read_actions(roots: Sequence[Element], asked: LabelOptions, source: Path) -> Actions:
    """Labels that are only for skeletons, polygons, tags and the like get no role, unless they name a person."""
    counts: Counter[str] = Counter()
    options: dict[str, Options] = {}
    answers: Counter[tuple[str, str, str]] = Counter()
    not_boxes = set()
    for root in roots:
        for element in root.iterfind("meta//labels/label"):
            label = element.findtext("name", "").strip()
            counts[label] += 0
            if element.findtext("type", "any").strip() not in ("any", "rectangle") or element.findtext("parent"):
                not_boxes.add(label)
            for name, values in _declared_options(element):
                known = options.setdefault(label, {})
                known[name] = list(dict.fromkeys(known.get(name, []) + values))
        for label, shape in shapes_in(root):
            counts[label] += shape.tag == "box"
            if shape.tag != "box":
                not_boxes.add(label)
            answers.update((label, *pair) for pair in attributes_of(shape).items() if pair[1] not in UNSET)
        for track in root.iterfind("track"):
            answers.update((track.get("label", "").strip(), *pair) for pair in attributes_of(track).items())

    # Free text is a choice too, among the values that it has, where it holds the actions.
    declared = {(label, name) for label, known in options.items() for name in known}
    for label, name, value in answers:
        if (label, name) not in declared and (HOLDS_ACTIONS.fullmatch(name) or name in asked.attributes):
            options.setdefault(label, {}).setdefault(name, []).append(value)

    unboxed = {label for label in not_boxes if not counts[label] and not asked.means_person(label)}
    named = {*asked.people, *asked.ignore}
    actions = Actions({label: n for label, n in counts.items() if label not in unboxed - named}, options, asked, source)
    uses: Counter[str] = Counter()
    for (label, name, _), count in answers.items():
        uses[name] += count * (label in actions.roles.people)
    report_attributes(uses, actions.chosen)
    return actions


def words_in(root: Element) -> set[str]:
    """The names of an export's labels and attributes, and the values of those."""
    words = {one.get("label", "").strip() for one in root.iter() if "label" in one.attrib}
    for label in root.iterfind("meta//labels/label"):
        words.add(label.findtext("name", "").strip())
        words.update(word for name, values in _declared_options(label) for word in (name, *values))
    return words | {(one.text or "").strip() for one in root.iter("attribute")}


def _declared_options(label: Element) -> Iterator[tuple[str, list[str]]]:
    """The values of each attribute that is a choice."""
    for attribute in label.iterfind("attributes/attribute"):
        if old := OLD_SPELLING.fullmatch((attribute.text or "").strip()):
            kind, name, values = old[1], old[2], old[3].split(",")
        else:
            kind, name = attribute.findtext("input_type", "").strip(), attribute.findtext("name", "")
            values = attribute.findtext("values", "").splitlines()
        choices = ["true"] if kind == "checkbox" else [value for value in map(str.strip, values) if value not in UNSET]
        if kind in ("checkbox", "radio", "select") and choices:
            yield name.strip(), choices
