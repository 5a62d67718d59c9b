"""Changing values in params.yaml, and nothing else in it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedBase, CommentedMap, CommentedSeq
from ruamel.yaml.tokens import CommentToken

from actorlab.config.settings import load_settings, section_of
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.runtime.layout import locked
from actorlab.tuning.settings import as_arguments, format_point


def write_params(path: Path, values: Mapping[str, Any]) -> None:
    """Set values by their dotted keys, and keep the file's comments, order and quotes."""
    with locked(path.parent, "params"):
        _rewrite(path, values)


def _rewrite(path: Path, values: Mapping[str, Any]) -> None:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 1_000_000
    # ruamel forgets how the file was indented, and how it spelled null.
    indent = len(min(re.findall(rb"^ +(?=\w)", content := path.read_bytes(), re.MULTILINE), default=b"  "))
    null = "null" * (b": null" in content)
    yaml.indent(mapping=indent, sequence=indent + 2, offset=indent)
    yaml.representer.add_representer(type(None), lambda to, _: to.represent_scalar("tag:yaml.org,2002:null", null))
    tree = yaml.load(content.replace(b"\r\n", b"\n")) or CommentedMap()
    for key, value in values.items():
        known = _known_parts(tree, key)
        section, last = section_of(tree, key)
        if isinstance(section.get(last), CommentedBase) and (
            inner := _comments([section.ca.items.get(last), section[last]])
        ):
            # ruamel hangs a comment on whatever comes before it, so a list's last item holds the next section's.
            text = "".join(dict.fromkeys(token.value for token in inner))
            section.ca.items[last] = [None, None, CommentToken(text, inner[0].start_mark), None]
        section[last] = _on_one_line(value)
        _new_keys_first(tree, key, known)
    with atomic_write(path) as draft:
        with draft.open("w", encoding="utf-8", newline="\r\n" if b"\r\n" in content else "\n") as file:
            yaml.dump(tree, file)
        if load_settings(draft) != load_settings(path, as_arguments(values)):
            raise UserError(f"{path} shares values by anchors, so set these by hand: {format_point(values)}")


def _known_parts(tree: Any, key: str) -> int:
    first, _, rest = key.partition(".")
    return 1 + _known_parts(tree[first], rest) if isinstance(tree, dict) and first in tree else 0


def _new_keys_first(tree: Any, key: str, known: int) -> None:
    """At the end of its section, a new key would come under the next section's comment."""
    parts = key.split(".")
    if 0 < known < len(parts):
        section, new = section_of(tree, ".".join(parts[: known + 1]))
        if isinstance(section, CommentedMap):
            section.move_to_end(new, last=False)


def _comments(node: Any) -> list[CommentToken]:
    if isinstance(node, CommentToken):
        return [node]
    parts = list(node.values() if isinstance(node, dict) else node) if isinstance(node, list | dict) else []
    own = list(node.ca.items.values()) if isinstance(node, CommentedBase) else []
    return [token for part in (*parts, *own) for token in _comments(part)]


def _on_one_line(value: Any) -> Any:
    if not isinstance(value, list | dict):
        return value
    written = CommentedSeq(value) if isinstance(value, list) else CommentedMap(value)
    written.fa.set_flow_style()
    return written
