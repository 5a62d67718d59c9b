"""Weight files: saving and reading our own, and downloading and safely reading published checkpoints."""

import logging
import pickle
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from actorlab.core.artifacts import write_card
from actorlab.core.atomic import atomic_write
from actorlab.core.errors import UserError
from actorlab.core.section import Section, fingerprint

StateDict = dict[str, torch.Tensor]
WEIGHTS_FILE = "model.safetensors"

LEGACY_STORAGE_TYPES = {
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

log = logging.getLogger(__name__)


def _stub_class(name: str) -> tuple[Any, str]:
    """Make an empty class to unpickle in place of `name`. torch needs a separate class for each name."""
    return type(name, (), {}), name


# AlphAction's checkpoints also hold its feature memory, as objects of its own classes. These stubs skip them.
SAFE_GLOBALS: list[Any] = [
    *(
        _stub_class(f"{package}.structures.{name}")
        for package in ("alphaction", "AlphAction")
        for name in ("memory_pool.MemoryPool", "bounding_box.BoxList")
    ),
    (lambda *_: {}, "collections.defaultdict"),
    dict,
]


def save_model(network: nn.Module | StateDict, card: Section, card_name: str, folder: Path) -> None:
    """Write a folder with the network's weights and its card, atomically."""
    weights = network.state_dict() if isinstance(network, nn.Module) else network
    # Cloned, because under ZeRO the parameters are views of one flat tensor.
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()}
    with atomic_write(folder) as draft:
        draft.mkdir()
        (draft / WEIGHTS_FILE).write_bytes(save(weights))
        write_card(card, draft / card_name)


def read_weights(folder: Path) -> StateDict:
    """Read the state dict in a folder that `save_model` wrote."""
    try:
        return load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder / WEIGHTS_FILE} is missing or damaged: {error}") from error


def mismatched_keys(first: StateDict, second: StateDict) -> set[str]:
    """Return the keys that only one state dict has, or whose shapes differ."""
    shapes = [{(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (first, second)]
    return {name for name, _ in shapes[0] ^ shapes[1]}


def fetch_weights(address: str, root: Path) -> Path:
    """Return the local file for a path relative to `root`, or for a URL, which is downloaded to torch's cache once."""
    if urlsplit(address).scheme not in ("http", "https"):
        path = root / Path(address).expanduser()
        if not path.exists():
            raise UserError(f"There are no weights at {path}.")
        return path
    # Many releases call their file model_final, so the folder is named after the whole address.
    path = Path(torch.hub.get_dir(), "actorlab", fingerprint(address)[:12], Path(urlsplit(address).path).name)
    if not path.is_file():
        log.info("Downloading %s.", address)
        try:
            with requests.get(address, stream=True, timeout=30) as response, atomic_write(path) as draft:
                response.raise_for_status()
                if response.headers.get("Content-Type", "").startswith("text/html"):
                    raise requests.RequestException("the answer is a web page")
                with draft.open("wb") as file:  # unlike torch's own download, this notices one that ends early
                    file.writelines(response.iter_content(1 << 20))
        except requests.RequestException as error:
            raise UserError(
                f"Cannot download {address}: {error}\nGet it another way, and save it as {path}."
            ) from error
    return path


def is_torch_file(path: Path) -> bool:
    """Tell a torch file by its content, because some published ones are named `.pkl`."""
    return _header(path).startswith(b"PK") or _is_legacy(path)


def read_state_dict(path: Path) -> StateDict:
    """Read the state dict in a torch checkpoint."""
    return read_torch_checkpoint(path)[0]


def read_torch_checkpoint(path: Path) -> tuple[StateDict, dict[str, Any]]:
    """Read a torch checkpoint without running its code. Return its state dict and all its top-level entries."""
    try:
        with torch.serialization.safe_globals(SAFE_GLOBALS):
            content = _load_legacy(path) if _is_legacy(path) else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is truncated, is not a torch checkpoint, or holds more than plain data.") from error
    entries = content if isinstance(content, dict) else {}
    content = next((entries[key] for key in ("state_dict", "model_state", "model") if key in entries), content)
    if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise UserError(f"{path} does not hold a state dict.")
    return {str(name).removeprefix("module."): tensor for name, tensor in content.items()}, entries


def _is_legacy(path: Path) -> bool:
    return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in _header(path)


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _load_legacy(path: Path) -> Any:
    """Read torch's format from before version 1.6 onto the CPU. Objects of unknown classes become placeholders.

    Most published weights are that old, and `torch.load(weights_only=True)` refuses them. A file is five pickles: three
    of header, the content, and the keys of its storages. Then comes each storage, as a count and its raw elements.
    """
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
    """An object that accepts and discards whatever a pickle gives it."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...

    def __setitem__(self, *_: object) -> None: ...

    def extend(self, _: object) -> None: ...


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing. Its tensors are views of storages, which are filled afterwards."""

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
            case "torch" | "torch.cuda", _ if name in LEGACY_STORAGE_TYPES:
                return LEGACY_STORAGE_TYPES[name]
        return _Placeholder

    def persistent_load(self, saved: Any) -> Tensor:
        kind, dtype, key, _device, count, view = saved
        if kind != "storage" or view is not None:
            raise pickle.UnpicklingError("it holds more than plain tensors")
        if key not in self._storages:
            self._storages[key] = torch.empty(count, dtype=dtype)
        return self._storages[key]
