"""Reading pickles of plain data without running the code that a pickle can carry."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from actorlab.core.errors import UserError
from actorlab.data.reading.documents import DOCUMENT_LIMIT, require_size

ALLOWED = {
    "_codecs": {"encode"},
    "builtins": {"bytes", "dict", "list", "set", "tuple"},
    "collections": {"OrderedDict", "defaultdict"},
    "numpy": {"dtype"},
    "numpy._core.multiarray": {"scalar"},
    "numpy._core.numeric": {"_frombuffer"},
}
# An array is pickled as an empty one that is then filled. The real constructor could point at any memory.
STAND_INS = {
    ("numpy", "ndarray"): "ndarray",
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: np.empty(0, np.int8),
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if (module, name) in STAND_INS:
            return STAND_INS[module, name]
        if name not in ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")
        return super().find_class(module, name)


def load_pickle(path: Path) -> Any:
    require_size(path, DOCUMENT_LIMIT)
    with path.open("rb") as file:
        try:
            return _DataUnpickler(file, encoding="latin1").load()  # latin1 reads Python 2's arrays
        except Exception as error:  # a damaged pickle can raise anything
            raise UserError(f"Cannot read {path} as a pickle: {error}") from error
