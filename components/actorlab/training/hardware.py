"""Where a model runs, and how it is fed."""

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

# A container's limit, under versions 2 and 1 of Linux's control groups.
MEMORY_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool
    loaders: int

    @classmethod
    def detect(cls, precision: str = "auto", loaders: int | None = None) -> Hardware:
        """This process's GPU if it has one, and otherwise the CPU."""
        cores, gpu = torch.get_num_threads(), torch.cuda.is_available()
        device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if gpu else _cpu_has_bf16()
        if precision == "fp32":  # by default, a GPU's convolutions round their inputs to 10 bits
            torch.backends.cudnn.allow_tf32 = False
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

    def usable_memory(self) -> float:
        """The bytes that this process can use: what is free on its GPU, or its cores' share of the machine's memory.

        On the CPU it does not go by what is free now, so that one machine always computes a result in the same way.
        """
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0]
        limits = [int(text) for path in MEMORY_LIMITS if path.exists() and (text := path.read_text().strip()) != "max"]
        whole = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])
        return whole * min(1, torch.get_num_threads() / len(os.sched_getaffinity(0)))

    def prefetch[Key, Loaded](
        self, load: Callable[[Key, Cropper], Loaded], keys: Iterable[Key], clips_per_key: int = 1
    ) -> Iterator[Loaded]:
        """`load(key, cutter)` for each key in order. With loaders, threads call it ahead of use.

        `clips_each` is the number of loaders that one call can keep busy.
        """
        cropper, ahead = get_cropper(self.loaders), 2 + self.loaders // clips_per_key
        if not self.loaders:
            yield from (load(key, cropper) for key in keys)
            return
        threads = ThreadPoolExecutor(ahead, "prefetch", self._start_thread)
        pending: deque[Future[Loaded]] = deque()
        try:
            for key in keys:
                pending.append(threads.submit(lambda key: self._pinned(load(key, cropper)), key))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def prefetch_to_device[Loaded](self, batches: Iterable[Loaded]) -> Iterator[Loaded]:
        """Each on the device. While the model works on one, a side stream copies the next."""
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
            torch.cuda.set_device(self.device)  # or pinning would take memory on the first GPU

    def _pinned[Loaded](self, batch: Loaded) -> Loaded:
        return _each_tensor(_pinned, batch) if self.device.type == "cuda" else batch


def to_device(value: Any, device: torch.device) -> Any:
    """With the tensors in its lists and named tuples on the device. From pinned memory, the host does not wait."""
    return _each_tensor(lambda tensor: tensor.to(device, non_blocking=True), value)


def _each_tensor(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list):
        return [_each_tensor(change, one) for one in value]
    return type(value)(*(_each_tensor(change, one) for one in value)) if isinstance(value, tuple) else value


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy copies on one core, where torch would start a team of threads for each of ours."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = tensor.numpy()
    return pinned


def _cpu_has_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
