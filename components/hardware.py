"""Where a model runs, and how it is fed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool
    loaders: int

    @classmethod
    def find(cls, precision: str = "auto", loaders: int | None = None) -> Hardware:
        """This process's GPU if it has one, and otherwise the CPU."""
        cores, gpu = torch.get_num_threads(), torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if gpu else _cpu_has_bf16()
        if loaders is None:
            loaders = min(cores - 1, 16) if gpu else cores // 8  # on the CPU, the model needs the cores more
        return cls(device, native_bf16 if precision == "auto" else precision == "bf16", loaders)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def seed(self, seed: int) -> None:
        """`torch.manual_seed` would also note a traceback for each kind of device that is absent."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def prefetch[Key, Loaded](self, load: Callable[[Key], Loaded], keys: Sequence[Key]) -> Iterator[Loaded]:
        """`load(key)` for each key in order, made ahead of use by the loader processes."""
        cv2.setNumThreads(1)  # crops are too small to gain from threads, and its pool does not survive a fork
        loader = DataLoader(
            _Lookup(load),
            sampler=keys,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=min(self.loaders, len(keys) // 2),  # a process costs more than it saves on one batch
            pin_memory=self.device.type == "cuda",
        )
        return iter(loader)

    def copied_ahead[Loaded](self, batches: Iterable[Loaded]) -> Iterator[Loaded]:
        """Each on the device. While the model works on one, a side stream copies the next."""
        streams = torch.get_device_module(self.device)
        side, ready = streams.Stream(), None
        for batch in chain(batches, [None]):
            main = streams.current_stream()
            main.wait_stream(side)  # for the batch that is ready
            side.wait_stream(main)  # as the copy may reuse the memory of an earlier one
            with streams.stream(side):
                following = moved(batch, self.device)
            if ready is not None:
                yield ready
            ready = following


def moved(value: Any, device: torch.device) -> Any:
    """With the tensors in its lists and named tuples on the device. From pinned memory, the host does not wait."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, list):
        return [moved(one, device) for one in value]
    return type(value)(*(moved(one, device) for one in value)) if isinstance(value, tuple) else value


def _cpu_has_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@dataclass
class _Lookup(torch.utils.data.Dataset):
    load: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        return self.load(key)


def _unchanged[Loaded](loaded: Loaded) -> Loaded:
    return loaded
