"""Weight files: getting released ones, and storing our own."""

import hashlib
import json
import logging
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from actorlab.core.atomic import replacing
from actorlab.core.errors import UserError, require_format
from actorlab.core.section import Section, fingerprint
from actorlab.models.legacy_torch import load_legacy

Tensors = dict[str, torch.Tensor]
WEIGHTS = "model.safetensors"

log = logging.getLogger(__name__)


def _stand_in(name: str) -> tuple[Any, str]:
    """A class that does nothing, for an object that we do not want. torch needs another for each name."""
    return type(name, (), {}), name


# AlphAction's checkpoints also hold its memory, as objects of its own classes.
STAND_INS: list[Any] = [
    *(
        _stand_in(f"{package}.structures.{name}")
        for package in ("alphaction", "AlphAction")
        for name in ("memory_pool.MemoryPool", "bounding_box.BoxList")
    ),
    (lambda *_: {}, "collections.defaultdict"),
    dict,
]


def fetch(address: str, root: Path) -> Path:
    """A path from `root`, or a URL, which is downloaded once into torch's cache."""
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
            with requests.get(address, stream=True, timeout=30) as response, replacing(path) as draft:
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
    """By its content: some releases call a torch file `.pkl`."""
    return _start_of(path).startswith(b"PK") or _is_legacy(path)


def _is_legacy(path: Path) -> bool:
    return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in _start_of(path)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def read_torch_file(path: Path) -> Tensors:
    """The state dict in a checkpoint."""
    return read_torch_checkpoint(path)[0]


def read_torch_checkpoint(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """The state dict, and the entries around it. No code that the file carries is run."""
    try:
        with torch.serialization.safe_globals(STAND_INS):
            content = load_legacy(path) if _is_legacy(path) else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is cut short, is not a torch checkpoint, or holds more than plain data.") from error
    entries = content if isinstance(content, dict) else {}
    content = next((entries[key] for key in ("state_dict", "model_state", "model") if key in entries), content)
    if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise UserError(f"{path} does not hold a state dict.")
    return {str(name).removeprefix("module."): tensor for name, tensor in content.items()}, entries


def differing(first: Tensors, second: Tensors) -> set[str]:
    """The names that only one of them has, or whose shapes differ."""
    shapes = [{(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (first, second)]
    return {name for name, _ in shapes[0] ^ shapes[1]}


def save_model(network: nn.Module, card: Section, card_name: str, folder: Path) -> None:
    # Cloned, because under ZeRO the parameters are views of one flat tensor.
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in network.state_dict().items()}
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / WEIGHTS).write_bytes(save(weights))
        (draft / card_name).write_text(card.model_dump_json(indent=2), encoding="utf-8")


def read_weights(folder: Path) -> Tensors:
    try:
        return load_file(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder / WEIGHTS} is missing or damaged: {error}") from error


def read_card[Card: Section](kind: type[Card], path: Path) -> Card:
    """`kind` has a `format_version`, whose default is the one that this release reads."""
    try:
        fields = json.loads(path.read_bytes())
        require_format(fields.get("format_version"), kind.model_fields["format_version"].default, path.parent)
        return kind.model_validate(fields)
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, ValidationError) as error:
        raise UserError(f"{path} is not a valid card: {error}") from error


def content_hash(path: Path) -> str:
    """Of a file, or of the files directly in a model's folder but for notes."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and file.suffix not in (".txt", ".md"))
    return fingerprint([_file_hash(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])


@lru_cache
def _file_hash(path: Path, *_signs_of_change: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
