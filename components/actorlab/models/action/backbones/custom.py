"""A researcher's own backbone. Its source goes into the model's card, and so wherever the model goes."""

import importlib
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from actorlab.core.errors import UserError
from actorlab.core.section import fingerprint
from actorlab.models.action.backbones.base import BackboneSettings


def read_backbone_code(name: str, root: Path) -> dict[str, str]:
    """The files of the module or package that `module:Class` starts with. Empty if it is an installed one."""
    top = name.partition(":")[0].partition(".")[0]
    if not top.isidentifier():
        return {}
    files = [*root.glob(f"{top}.py"), *root.glob(f"{top}/**/*.py")]
    return {
        path.relative_to(root).as_posix(): importlib.util.decode_source(path.read_bytes()) for path in sorted(files)
    }


def installed_source(settings: BackboneSettings, code: Mapping[str, str]) -> str:
    """The module of a custom backbone that is installed, and so is not in the card."""
    if settings.kind != "custom" or code:
        return ""
    return inspect.getsource(sys.modules[find_class(settings.name, code).__module__])


def find_class(name: str, code: Mapping[str, str]) -> Any:
    module, _, attribute = name.partition(":")
    if not attribute or not all(part.isidentifier() for part in module.split(".")):
        raise UserError(f"Write a custom backbone's name as module:Class, not as {name}.")
    if code:  # under a name of its own, so that two versions can be loaded side by side
        package = f"actorlab_backbone_{fingerprint(code)}"
        if package not in sys.modules:
            sys.meta_path.insert(0, _CarriedCode(package, code))
        module = f"{package}.{module}"
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(
            f"Cannot import the backbone {name}: {error}. Its own files must import each other with dots."
        ) from error


class _CarriedCode(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]  # typeshed's own clash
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
