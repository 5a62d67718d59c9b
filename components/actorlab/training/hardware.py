"""The device that a model runs on, and the prefetching that keeps it supplied with batches."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from actorlab.video.clips import Cropper
from actorlab.video.loaders import get_cropper

# A container's memory limit, under cgroups v2 and v1.
MEMORY_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    """The device, the precision and the number of loader processes that this process runs a model with."""

    device: torch.device
    bf16: bool
    loaders: int  # the number of loader processes; with 0, this process decodes the clips itself

    @classmethod
    def detect(cls, precision: str = "auto", loaders: int | None = None) -> Hardware:
        """Choose this process's GPU if it has one, and otherwise the CPU.

        The precision `auto` means bf16 where the hardware supports it natively. `loaders` defaults to a number that
        suits the device and the cores.
        """
        cores, gpu = torch.get_num_threads(), torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if gpu else _cpu_has_bf16()
        if precision == "fp32":  # by default, a GPU's convolutions round their inputs to 10 bits
            torch.backends.cudnn.allow_tf32 = False
        if loaders is None:
            loaders = min(cores - 1, 16) if gpu else cores // 8  # on the CPU, the model needs the cores more
        return cls(device, native_bf16 if precision == "auto" else precision == "bf16", loaders)

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context, which does nothing unless `bf16` is set."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def seed(self, seed: int) -> None:
        """Seed the CPU's generator and this device's.

        `torch.manual_seed` is avoided because it also records a traceback for each kind of device that is absent.
        """
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def usable_memory(self) -> float:
        """Return the bytes that this process can use: what is free on its GPU, or its cores' share of the RAM.

        On the CPU it ignores what is free at the moment, so that one machine always computes a result in the same way.
        """
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0]
        limits = [int(text) for path in MEMORY_LIMITS if path.exists() and (text := path.read_text().strip()) != "max"]
        total = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])
        return total * min(1, torch.get_num_threads() / len(os.sched_getaffinity(0)))

    def prefetch[Key, Loaded](
        self, load: Callable[[Key, Cropper], Loaded], keys: Iterable[Key], clips_per_key: int = 1
    ) -> Iterator[Loaded]:
        """Yield `load(key, cropper)` for each key in order.

        If there are loaders, threads make the calls ahead of use, and pin the results for a GPU. `clips_per_key` is the
        number of loaders that one call can keep busy.
        """
        cropper, ahead = get_cropper(self.loaders), 2 + self.loaders // clips_per_key
        if not self.loaders:
            yield from (load(key, cropper) for key in keys)
            return
        threads = ThreadPoolExecutor(ahead, "prefetch", self._start_thread)
        pending: deque[Future[Loaded]] = deque()
        try:
            for key in keys:
                pending.append(threads.submit(lambda key: self._pin_batch(load(key, cropper)), key))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def prefetch_to_device[Loaded](self, batches: Iterable[Loaded]) -> Iterator[Loaded]:
        """Yield each batch on the device. While the model works on one, a side stream copies the next."""
        streams = torch.get_device_module(self.device)
        side, ready = streams.Stream(), None
        for batch in chain(batches, [None]):
            main = streams.current_stream()
            main.wait_stream(side)  # for the batch that is ready
            side.wait_stream(main)  # as the copy may reuse the memory of an earlier one
            with streams.stream(side):
                following = to_device(batch, self.device)
            if ready is not None:
                yield ready
            ready = following

    def _start_thread(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # otherwise pinning would take memory on the first GPU

    def _pin_batch[Loaded](self, batch: Loaded) -> Loaded:
        return _map_tensors(_pinned_copy, batch) if self.device.type == "cuda" else batch


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in nested lists and named tuples to `device`. Copies from pinned memory do not block."""
    return _map_tensors(lambda tensor: tensor.to(device, non_blocking=True), value)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list):
        return [_map_tensors(function, one) for one in value]
    return type(value)(*(_map_tensors(function, one) for one in value)) if isinstance(value, tuple) else value


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor to pinned memory with NumPy, since torch would start a thread pool for each prefetch thread."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = tensor.numpy()
    return pinned


def _cpu_has_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
