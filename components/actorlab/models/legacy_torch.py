"""Reading torch's file format from before version 1.6, without running any code that a file carries.

Most released weights are that old, and `torch.load(weights_only=True)` refuses them. A file is five pickles: three of
header, the content, and the keys of its storages. Then comes each storage, as a count and its raw elements.
"""

import pickle
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def load_legacy(path: Path) -> Any:
    """Plain data and tensors, on the CPU. Any other object becomes an empty placeholder."""
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        magic, _, system, content, keys = [_TensorUnpickler(file, storages).load() for _ in range(5)]
        if magic != torch.serialization.MAGIC_NUMBER or not system["little_endian"] or set(keys) != set(storages):
            raise pickle.UnpicklingError("it is not a whole little-endian torch file")
        for key in keys:
            storage = storages[key]
            count = int.from_bytes(file.read(8), "little")
            if count != len(storage) or file.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
                raise pickle.UnpicklingError("a tensor is cut short")
    return content


class _Placeholder:
    """Takes, and drops, whatever a pickle gives to an object."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...

    def __setitem__(self, *_: object) -> None: ...

    def extend(self, _: object) -> None: ...


class _TensorUnpickler(pickle.Unpickler):
    """Nothing that the file names is imported. Tensors are views of storages that are filled afterwards."""

    def __init__(self, file: BufferedReader, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="latin1")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: Tensor.as_strided(storage, size, stride, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in STORAGE_TYPES:
                return STORAGE_TYPES[name]
        return _Placeholder

    def persistent_load(self, saved: Any) -> Tensor:
        kind, dtype, key, _device, count, view = saved
        if kind != "storage" or view is not None:
            raise pickle.UnpicklingError("it holds more than plain tensors")
        if key not in self._storages:
            self._storages[key] = torch.empty(count, dtype=dtype)
        return self._storages[key]
