"""Importing a user's own backbone. Its source is stored in the model card, so it goes wherever the model goes."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from actorlab.core.errors import UserError
from actorlab.core.section import fingerprint


def read_backbone_code(name: str, root: Path) -> dict[str, str]:
    """Read the files of the top-level module or package of `module:Class`, keyed by their paths from `root`.

    The result is empty if the module is not under `root`, as with an installed one.
    """
    top = name.partition(":")[0].partition(".")[0]
    if not top.isidentifier():
        return {}
    files = [*root.glob(f"{top}.py"), *root.glob(f"{top}/**/*.py")]
    return {
        path.relative_to(root).as_posix(): importlib.util.decode_source(path.read_bytes()) for path in sorted(files)
    }


def import_backbone_class(name: str, code: Mapping[str, str]) -> Any:
    """Import `module:Class` from the source files in `code`, or from the installed packages if `code` is empty."""
    module, _, attribute = name.partition(":")
    if not attribute or not all(part.isidentifier() for part in module.split(".")):
        raise UserError(f"Write a custom backbone's name as module:Class, not as {name}.")
    if code:  # imported under a name of its own, so that two versions can be loaded side by side
        package = f"actorlab_backbone_{fingerprint(code)}"
        if package not in sys.modules:
            sys.meta_path.insert(0, _StoredCodeImporter(package, code))
        module = f"{package}.{module}"
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(
            f"Cannot import the backbone {name}: {error}. Its files must use relative imports for each other."
        ) from error


class _StoredCodeImporter(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]  # typeshed's own clash
    """Imports a package from source files that are held in memory."""

    def __init__(self, package: str, code: Mapping[str, str]) -> None:
        self._package, self._files = package, {f"{package}/{path}": text for path, text in code.items()}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stem = fullname.replace(".", "/")
        if any(file == f"{stem}.py" or file.startswith(f"{stem}/") for file in self._files):
            return importlib.util.spec_from_loader(fullname, self)
        return None

    def get_filename(self, fullname: str) -> str:
        stem = fullname.replace(".", "/")
        return f"{stem}.py" if f"{stem}.py" in self._files else f"{stem}/__init__.py"

    def get_data(self, path: str) -> bytes:
        return self._files.get(path, "").encode()
