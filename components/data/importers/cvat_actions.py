"""Which of a CVAT export's labels and attributes are the actions."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from actorlab.components.data.importers.attributes import Meanings, choose_attributes, is_switch
from actorlab.components.data.importers.records import PERSON, REGION
from actorlab.components.errors import UserError

FROM_LABELS = "label"
UNSET = {"", "__undefined__"}
OLD_SPELLING = re.compile(r"[@~](\w+)=([^:]+):(.*)", re.DOTALL)  # ~select=action:standing,walking

log = logging.getLogger(__name__)


class Actions:
    def __init__(self, root: Element, asked: Sequence[str], ignore: Sequence[str], source: Path) -> None:
        declared = [label.findtext("name", "").strip() for label in root.iterfind("meta//labels/label")]
        labels = list(dict.fromkeys(declared or [track.get("label", "") for track in root.iter("track")]))
        if unknown := [name for name in ignore if name not in labels]:
            raise UserError(f"--ignore names {unknown}, but the labels in {source} are {labels}.")
        self.labels = labels
        self.regions = {*ignore, *filter(REGION.fullmatch, labels)}
        options = _declared_options(root)
        people = [name for name in labels if name not in self.regions]
        chosen = [] if list(asked) == [FROM_LABELS] else _choose(options, asked, people, source)
        if unused := [name for name in options if name not in chosen]:
            log.info("These attributes are not read as actions, unless --actions names them: %s.", ", ".join(unused))

        self._meanings, self._chosen = Meanings({name: options[name] for name in chosen}), chosen
        self._by_label = not chosen and bool(asked or not all(map(PERSON.fullmatch, people)))
        carriers = [name for name in people if not chosen or _carries(root, name, chosen)]
        self.objects = {name for name in people if name not in carriers and not PERSON.fullmatch(name)}
        self.classes = people if self._by_label else self._meanings.classes
        self.exclusive = len(chosen) <= 1 and not self._meanings.switches

    def of(self, label: str, attributes: Mapping[str, str]) -> list[str] | None:
        """None for someone whose actions were not labelled. Raises KeyError for a value that is not declared."""
        if self._by_label:
            return [label]
        answers = [(name, attributes[name]) for name in self._chosen if attributes.get(name, "") not in UNSET]
        return self._meanings.of(answers) if answers else None


def _choose(options: dict[str, list[str]], asked: Sequence[str], people: list[str], source: Path) -> list[str]:
    """The attributes that hold the actions; none where the labels do, or where there are no actions."""
    if named := choose_attributes(asked, options, source):
        return named
    switches, is_person = [name for name in options if is_switch(options[name])], list(map(PERSON.fullmatch, people))
    if any(is_person) and switches:
        return switches
    if (all(is_person) and not options) or (not any(is_person) and not switches):
        return []
    raise UserError(
        f"It is not clear where the actions are in {source}. If they are its labels, {people}, import with "
        f"`--actions {FROM_LABELS}`. Otherwise give --actions for each attribute that holds them, out of "
        f"{list(options)}, or --ignore for each label that is not a person."
    )


def _carries(root: Element, label: str, chosen: list[str]) -> bool:
    tracks = (track for track in root.iter("track") if track.get("label") == label)
    return any(attribute.get("name") in chosen for track in tracks for attribute in track.iter("attribute"))


def _declared_options(root: Element) -> dict[str, list[str]]:
    """The values of each attribute that is a choice. Free text counts where it is called action, by its use."""
    options: dict[str, dict[str, None]] = {}
    for attribute in root.iterfind("meta//labels/label/attributes/attribute"):
        if old := OLD_SPELLING.fullmatch((attribute.text or "").strip()):
            kind, name, values = old[1], old[2], old[3].split(",")
        else:
            kind, name = attribute.findtext("input_type", ""), attribute.findtext("name", "")
            values = attribute.findtext("values", "").splitlines()
        if kind.strip() in ("checkbox", "radio", "select"):
            choices = ["true"] if kind.strip() == "checkbox" else map(str.strip, values)
            options.setdefault(name.strip(), {}).update(dict.fromkeys(v for v in choices if v not in UNSET))
    free = {attribute.get("name", "") for attribute in root.iterfind("track/box/attribute")} - options.keys()
    for name in choose_attributes((), sorted(free), Path()):
        used = ((one.text or "").strip() for one in root.iterfind("track/box/attribute") if one.get("name") == name)
        options[name] = dict.fromkeys(value for value in used if value not in UNSET)
    return {name: list(values) for name, values in options.items() if values}
