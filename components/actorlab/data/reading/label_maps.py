"""Reads label maps, which give class ids their names, and matches the ids in a label file to them."""

import codecs
import logging
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt

from actorlab.core.errors import UserError
from actorlab.data.reading.documents import parse_json, parse_objects, parse_yaml, read_text

QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
COMMENT = re.compile(rf"({QUOTED})|(?:#|//).*")
BLOCK = re.compile(rf"\b(?:item|label)\s*:?\s*\{{((?:{QUOTED}|[^{{}}\"'])*)\}}", re.IGNORECASE)
FIELD = re.compile(rf"(\w+)\s*:\s*({QUOTED}|[^\s,;]+)")
# After a colon the rest of the line is the name; in a table, only the next cell is.
NUMBERED = re.compile(r""""?(\d+)"?\s*(?:[:=]\s*(\S.*)|[,;\t]\s*((?:"[^"]*"|\([^)]*\)|[^,;\t])+).*)""")
STRUCTURED = re.compile(r"""^\s*(\{|\[\s*["'{\]])""", re.MULTILINE)
BACKGROUND = re.compile(r"[\W_]*(background|bg|none|no.action)[\W_]*", re.IGNORECASE)
WRAPPER_KEYS = (
    "id2label",
    "label2id",
    "label_map",
    "class_to_idx",
    "names",
    "classes",
    "labels",
    "categories",
    "actions",
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelMap:
    """The class names of a label map file, by id."""

    path: Path
    names: dict[int, str]
    numbered: bool  # false for a list of names without ids, which is counted from 1

    def resolve_ids(self, used: set[int], first_id: int | None) -> dict[int, str]:
        """Return the name of each id as the labels count them, given the ids that they use.

        Labels may count from 0 where the map counts from 1, or the reverse. `first_id` is their id for the map's first
        class. Without it the numbering is inferred, and an ambiguous one is an error.
        """
        as_written, first = self.names, min(self.names)
        if first_id is not None:
            return {number - first + first_id: name for number, name in self.names.items()}
        other_first = 1 if first == 0 else 0
        shifted = {number + (1 if first == 0 else -1): name for number, name in self.names.items()}
        by_position = dict(enumerate(self.names.values(), other_first))
        if used <= as_written.keys():
            # Ids usually start at 1, so such a map is trusted. One from 0 was often written apart from the labels.
            if (
                (not self.numbered or (first == 0 and not BACKGROUND.fullmatch(self.names[0])))
                and used
                and (used <= shifted.keys())
            ):
                raise UserError(
                    f"The labels use the class ids {min(used)} to {max(used)}, which could count the names in "
                    f"{self.path} from 0 or from 1. Import with --first-id 0 or --first-id 1, whichever is the "
                    f"labels' id for {self.names[first]}."
                )
            return as_written
        # Only the id that the other numbering adds can show that the labels use it.
        fitting = [names for names in (shifted, by_position) if used <= names.keys() and (first == 0 or 0 in used)]
        if not fitting:
            return as_written
        if any(fitting[0][number] != names[number] for names in fitting for number in used):
            raise UserError(
                f"The labels' ids start at {other_first} and those of {self.path} have gaps, so they could be its "
                f"ids shifted by one, or positions in it. For the first, import with --first-id "
                f"{min(shifted)}; for the second, number the map without gaps."
            )
        log.warning(
            "The labels count classes from %d, unlike %s: id %d is read as %s.",
            other_first,
            self.path,
            min(used),
            fitting[0][min(used)],
        )
        return fitting[0]


def read_label_map(path: Path) -> LabelMap:
    """Read a label map: AVA's protobuf text, JSON, YAML, lines of `1: name`, or a name on each line."""
    text = read_text(path)
    plain = COMMENT.sub(r"\1", text)
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith(("#", "//"))]
    numbered = [re.sub(r"\s+#(\s.*)?$", "", line) for line in lines]
    if path.suffix.lower() in (".yaml", ".yml"):
        pairs, has_ids = _parse_structured(parse_yaml(text, path), path)
    elif re.search(r"\b(item|label)\s*:?\s*\{", plain, re.IGNORECASE):
        blocks = BLOCK.findall(plain)
        if re.search(r"[{}]", BLOCK.sub("", plain)):
            raise UserError(f"{path} has a brace or a quote that is not closed. Check that the file is complete.")
        pairs, has_ids = [_parse_protobuf_entry(block, path) for block in blocks], True
    elif STRUCTURED.search(plain) or (path.suffix.lower() == ".json" and plain.lstrip().startswith("[")):
        pairs, has_ids = _parse_structured(parse_json(plain, object, path, "a label map in JSON"), path)
    elif has_ids := any(map(NUMBERED.fullmatch, numbered := _id_first(numbered))):
        pairs = _parse_numbered_lines(numbered, path)
    else:
        pairs = list(enumerate(numbered, 1))
    if not pairs:
        raise UserError(f"{path} names no classes. Write a line such as `1: walk` for each class.")
    numbers, names = (Counter(column) for column in zip(*pairs, strict=True))
    if repeated := [number for number, count in numbers.items() if count > 1]:
        raise UserError(f"{path} gives two classes the id {repeated[0]}. Keep one of them.")
    # Two ids are two classes, even under one name.
    return LabelMap(path, {n: f"{name} ({n})" if names[name] > 1 else name for n, name in sorted(pairs)}, has_ids)


def resolve_classes(
    used: list[str], path: Path | None, first_id: int | None
) -> tuple[dict[str, int | None], dict[str, int]]:
    """Match the ids or names that labels use to the label map at `path`, if there is one.

    Return the classes with their ids, and the position among them of each id or name that the labels may use.
    """
    by_id = all(name.isdecimal() for name in used)
    if path is None:
        if first_id is not None:
            raise UserError("--first-id is the id of a label map's first class. Give the label map with --labels.")
        if by_id and used:
            log.warning("Without --labels, the classes are named by their ids.")
        return {name: int(name) if by_id else None for name in used}, {name: n for n, name in enumerate(used)}
    label_map = read_label_map(path)
    position = {name: number for number, name in enumerate(label_map.names.values())}
    classes: dict[str, int | None] = {name: number for number, name in label_map.names.items()}
    if not by_id:
        return classes, {str(number): position[name] for number, name in label_map.names.items()} | position
    names = label_map.resolve_ids(set(map(int, used)), first_id)
    return classes, {str(number): position[name] for number, name in names.items()}


class _Entry(BaseModel):
    id: NonNegativeInt = Field(validation_alias=AliasChoices("id", "label_id", "class_id", "action_id"))
    name: str = Field(validation_alias=AliasChoices("name", "label", "class_name", "action"))


def _parse_structured(content: object, path: Path) -> tuple[list[tuple[int, str]], bool]:
    """Return the (id, name) pairs of a list or of a mapping in either direction, and whether it gave the ids."""
    if isinstance(content, dict):
        content = next((content[key] for key in WRAPPER_KEYS if isinstance(content.get(key), dict | list)), content)
    kind = "a map between class names and ids"
    if isinstance(content, dict) and all(isinstance(entry, dict) for entry in content.values()):
        content = [{"id" if str(key).isdecimal() else "name": key} | entry for key, entry in content.items()]
    if isinstance(content, list) and all(isinstance(entry, list) for entry in content):
        return parse_objects(content, list[tuple[NonNegativeInt, str]], path, kind), True
    if isinstance(content, list) and all(isinstance(entry, dict) for entry in content):
        return [(entry.id, entry.name) for entry in parse_objects(content, list[_Entry], path, kind)], True
    if isinstance(content, list):
        return list(enumerate(map(str, parse_objects(content, list[str | int], path, kind)), 1)), False
    if isinstance(content, dict) and all(str(key).isdecimal() for key in content):
        return [(n, str(name)) for n, name in parse_objects(content, dict[int, str | int], path, kind).items()], True
    return [(n, name) for name, n in parse_objects(content, dict[str, NonNegativeInt], path, kind).items()], True


def _parse_protobuf_entry(block: str, path: Path) -> tuple[int, str]:
    fields = {key.lower(): value for key, value in FIELD.findall(block)}
    number = fields.get("id") or fields.get("label_id") or "0"  # protobuf leaves a zero out
    if not number.isdecimal() or not re.fullmatch(QUOTED, fields.get("name", "")):
        raise UserError(f"{path} has an entry without a quoted name or an integer id: {' '.join(block.split())}")
    try:
        return int(number), codecs.escape_decode(fields["name"][1:-1].encode())[0].decode()
    except ValueError as error:
        raise UserError(
            f"{path} has a bad backslash in the name {fields['name']}. Write it as two backslashes."
        ) from error


def _id_first(lines: list[str]) -> list[str]:
    """Rewrite `1 name` and `name,1` as `1: name`, if every line after a possible header has that form."""
    for pattern in (r"(?P<id>\d+)[.)]? +(?P<name>[^\s:=,;].*)", r"(?P<name>.*\D.*?)\s*[:,;\t=]\s*(?P<id>\d+)"):
        found = [re.fullmatch(pattern, line) for line in lines]
        if any(found) and all(found[1:]):
            return [f"{entry['id']}: {entry['name']}" for entry in found if entry]
    return lines


def _parse_numbered_lines(lines: list[str], path: Path) -> list[tuple[int, str]]:
    """Parse lines of `id: name`. Lines above the first class are a title or a header."""
    pairs = []
    for line in lines:
        if found := NUMBERED.fullmatch(line):
            pairs.append((int(found[1]), (found[2] or found[3]).rstrip(",;\t ").strip('"')))
        elif pairs and line.strip(",;"):
            raise UserError(f"{path} has a line that is not `id: name`: {line}")
    return pairs
