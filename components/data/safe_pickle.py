"""Reading pickles of plain data without running the code that a pickle can carry."""

import pickle
from pathlib import Path
from typing import Any

from actorlab.components.errors import UserError

ALLOWED = {
    "_codecs": {"encode"},
    "builtins": {"bytes", "dict", "list", "set", "tuple"},
    "collections": {"OrderedDict", "defaultdict"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if name not in ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")
        return super().find_class(module, name)


def load_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _DataUnpickler(file, encoding="latin1").load()  # latin1 reads Python 2's arrays
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"Cannot read {path} as a pickle: {error}") from error
