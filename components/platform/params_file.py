"""Changing values in params.yaml, and nothing else in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedBase, CommentedMap, CommentedSeq
from ruamel.yaml.tokens import CommentToken

from actorlab.components.atomic import replacing
from actorlab.components.errors import UserError
from actorlab.components.settings import load_settings, section_of
from actorlab.components.sweeps.settings import as_arguments, spelled


def write_params(path: Path, values: Mapping[str, Any]) -> None:
    """`values` go by their dotted keys. Comments, order and quotes stay."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 1_000_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    null = "null" * (b": null" in path.read_bytes())  # ruamel forgets how each was spelled
    yaml.representer.add_representer(type(None), lambda to, _: to.represent_scalar("tag:yaml.org,2002:null", null))
    tree = yaml.load(path) or CommentedMap()
    for key, value in values.items():
        section, last = section_of(tree, key)
        if isinstance(section.get(last), CommentedBase) and (
            inner := _comments([section.ca.items.get(last), section[last]])
        ):
            # ruamel hangs a comment on whatever comes before it, so a list's last item holds the next section's.
            text = "".join(dict.fromkeys(token.value for token in inner))
            section.ca.items[last] = [None, None, CommentToken(text, inner[0].start_mark), None]
        section[last] = _on_one_line(value)
    with replacing(path) as draft:
        yaml.dump(tree, draft)
        if load_settings(draft) != load_settings(path, as_arguments(values)):
            raise UserError(f"{path} shares values by anchors, so set these by hand: {spelled(values)}")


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
