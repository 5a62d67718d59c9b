"""Choosing the micro-batch: the number of samples in one forward pass of one worker."""

import math
import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from actorlab.core.errors import UserError
from actorlab.training.hardware import Hardware, to_device
from actorlab.training.settings import TrainSettings
from actorlab.training.task import TrainTask

# The rest of the memory is left for kernels' workspaces, prefetched batches and, on a CPU, other processes.
USABLE_MEMORY = {"cuda": 0.85, "cpu": 0.5}
OUT_OF_MEMORY = re.compile("DefaultCPUAllocator|out of memory|_ALLOC_FAILED|_ALLOCATION_FAILED")
OUT_OF_MEMORY_MESSAGE = (
    "The training runs out of memory even with one sample at a time. Lower `clip.size`, `clip.frames` or "
    "`action.max_people` (for a detector, `pictures.short_sides`), or set `action.backbone.checkpointing`, "
    "`zero` or `offload`."
)


def choose_micro_batch(task: TrainTask[Any], settings: TrainSettings, hardware: Hardware, halvings: int = 0) -> int:
    """Return `settings.micro_batch` or, if that is unset, the largest size that fits in memory.

    The size is halved `halvings` times, once for each attempt that ran out of memory. Every worker calls this, and gets
    the same result.
    """
    per_worker = math.ceil(settings.batch / dist.get_world_size())
    size = min(per_worker, settings.micro_batch or task.max_micro_batch or per_worker)
    if settings.micro_batch is None and size > 1:
        fitting = torch.tensor(min(size, _samples_that_fit(task, settings, hardware)), device=hardware.device)
        dist.all_reduce(fitting, dist.ReduceOp.MIN)
        size = max(1, int(fitting))
    size = math.ceil(per_worker / math.ceil(per_worker / size))  # even out the micro-batches of a step
    for _ in range(halvings):
        if size == 1:
            raise UserError(OUT_OF_MEMORY_MESSAGE)
        size = math.ceil(size / 2)
    return size


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error means that memory ran out.

    Only torch's GPU allocator has an exception class for this. The CPU allocator, CUDA and its libraries say it only in
    their messages.
    """
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def activation_bytes(task: TrainTask[Any], model: nn.Module, hardware: Hardware) -> int:
    """Measure the peak memory of a forward and backward pass on the largest sample, without weights and gradients."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    sample = to_device(task.largest_sample(), hardware.device)
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    with _PeakMemory([*model.state_dict().values(), *gradients]) as memory:
        with hardware.autocast():
            loss = task.summed_loss(model, sample)
        loss.backward()
    return memory.peak


def _samples_that_fit(task: TrainTask[Any], settings: TrainSettings, hardware: Hardware) -> int:
    """Extrapolate from the largest sample. On a CPU, trying ever larger batches would get the process killed."""
    usable = hardware.usable_memory() * USABLE_MEMORY[hardware.device.type]
    model = task.build_model()
    weights, gradients = (
        _bytes(model.parameters()),
        _bytes(parameter for parameter in model.parameters() if parameter.requires_grad),
    )
    try:
        per_sample = activation_bytes(task, model.to(hardware.device), hardware)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(OUT_OF_MEMORY_MESSAGE) from error
    state = gradients * (2 if settings.optimizer == "adamw" else 1)
    if settings.zero:  # ZeRO shards the optimiser's state, and adds a sharded copy of the weights
        on_host = settings.offload and hardware.device.type == "cuda"
        state = 0 if on_host else (state + gradients) // dist.get_world_size()
    return int((usable - weights - 2 * gradients - state) // per_sample)  # gradients are copied to be reduced


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class _PeakMemory(TorchDispatchMode):
    """Tracks the peak size of all live tensors, because torch keeps no such figure for a CPU."""

    def __init__(self, existing: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._counted = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self._alive = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(outputs):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self._counted:
                self._counted.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return outputs

    def _add(self, size: int) -> None:
        self._alive += size
        self.peak = max(self.peak, self._alive)
