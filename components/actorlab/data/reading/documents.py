"""Reads text, JSON, YAML, XML and pickles safely, with one clear error for each way that a file can be wrong."""

import codecs
import pickle
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException, ElementTree
from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError

from actorlab.core.errors import MAX_ROWS_SHOWN, UserError

GIB = 2**30
TABLE_LIMIT = 8 * GIB  # AVA's labels are 0.08 GiB
DOCUMENT_LIMIT = 1 * GIB  # COCO's training labels are 0.44 GiB

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)

PICKLE_ALLOWED = {
    "_codecs": {"encode"},
    "builtins": {"bytes", "dict", "list", "set", "tuple"},
    "collections": {"OrderedDict", "defaultdict"},
    "numpy": {"dtype"},
    "numpy._core.multiarray": {"scalar"},
    "numpy._core.numeric": {"_frombuffer"},
}
# An array is pickled as an empty one that is then filled. The real constructor could point at any memory.
PICKLE_SUBSTITUTES = {
    ("numpy", "ndarray"): "ndarray",
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: np.empty(0, np.int8),
}


def read_bytes(path: Path) -> bytes:
    """Read a file of limited size, without its byte order mark."""
    require_size(path, DOCUMENT_LIMIT)
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with its line endings normalised."""
    try:
        return read_bytes(path).decode().replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error


def parse_json[T](text: str, schema: type[T], name: object, kind: str) -> T:
    """Parse JSON and validate it against a type. An error says that the file `name` is not `kind`, and why."""
    return _validated(_adapter(schema).validate_json, text, name, kind)


def parse_objects[T](content: object, schema: type[T], name: object, kind: str) -> T:
    """Validate Python objects against a type, with the same errors as `parse_json`."""
    return _validated(_adapter(schema).validate_python, content, name, kind)


def parse_yaml(text: str, name: object) -> object:
    """Parse YAML into plain data. `name` is the file, for errors."""
    try:
        return YAML(typ="safe").load(text)
    except YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {error}") from error


def parse_xml(content: bytes, name: object) -> Element:
    """Parse XML without expanding entities. `name` is the file, for errors."""
    # XML allows no blank line before its declaration. Moving them after it keeps the lines' numbers in messages.
    content = re.sub(rb"\A(\s+)(<\?xml.*?\?>)", rb"\2\1", content.removeprefix(codecs.BOM_UTF8), count=1)
    try:
        return ElementTree.fromstring(content)
    except DefusedXmlException as error:
        raise UserError(f"{name} declares XML entities, which are never expanded. Export it again.") from error
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"{name} is not valid XML: {error}") from error


def load_pickle(path: Path) -> Any:
    """Load a pickle of plain data and NumPy arrays, without running any code that it carries."""
    require_size(path, DOCUMENT_LIMIT)
    with path.open("rb") as file:
        try:
            return _DataUnpickler(file, encoding="latin1").load()  # latin1 reads Python 2's arrays
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"Cannot read {path} as a pickle: {error}") from error


def require_size(path: Path | str, limit: int, size: int | None = None) -> None:
    """Raise unless `path` is a file of 1 to `limit` bytes. Give `size` for a file inside an archive."""
    if size is None and not Path(path).is_file():
        raise UserError(f"{path} is not a file.")
    size = Path(path).stat().st_size if size is None else size
    if not size:
        raise UserError(f"{path} is empty.")
    if size > limit:
        raise UserError(f"{path} has {size / GIB:.1f} GiB, past the limit of {limit // GIB} GiB. Split it up.")


def require_utf8(path: Path) -> None:
    """Raise unless a file is UTF-8 text. The file is read in chunks."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                if "\0" in decoder.decode(chunk):
                    raise _not_utf8(path)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error


def _not_utf8(path: Path) -> UserError:
    return UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.")


def _validated[T](validate: Callable[[Any], T], content: object, name: object, kind: str) -> T:
    try:
        return validate(content)
    except ValidationError as error:
        faults = [
            f"  {'/'.join(map(str, fault['loc'])) or 'top level'}: {fault['msg']}"
            for fault in error.errors(include_input=False, include_url=False)[:MAX_ROWS_SHOWN]
        ]
        more = [f"  and {error.error_count() - MAX_ROWS_SHOWN} more"] if error.error_count() > MAX_ROWS_SHOWN else []
        raise UserError("\n".join([f"{name} is not {kind}:", *faults, *more])) from error


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if (module, name) in PICKLE_SUBSTITUTES:
            return PICKLE_SUBSTITUTES[module, name]
        if name not in PICKLE_ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")
        return super().find_class(module, name)
