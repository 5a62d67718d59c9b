"""The DeepSpeed engine, its optimiser and the learning-rate schedule."""

import gc
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine as Engine
from torch import nn

from actorlab.training.hardware import Hardware
from actorlab.training.sampling import Sampler
from actorlab.training.settings import TrainSettings


@contextmanager
def deepspeed_engine(
    model: nn.Module, lr_scale: Callable[[str], float], settings: TrainSettings, sampler: Sampler, hardware: Hardware
) -> Iterator[Engine]:
    """Wrap the model in a DeepSpeed engine, and destroy the engine on exit. The process group must already exist."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU, DeepSpeed would first compile a shared-memory operator, which needs a compiler and 40 s.
    # Filling this table itself, it would also spend a second on operators that are never used.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    # DeepSpeed would clone the process group, and the clone would time out after 10 minutes whatever ours is set to.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": sampler.micro_batch,
        "gradient_accumulation_steps": sampler.accumulation_steps,
        "gradient_clipping": settings.max_grad_norm if settings.zero else 0,  # DeepSpeed's own default is 1.0
        "timers": {"throughput": {"enabled": False}},  # it would make the host wait for the device
        "zero_optimization": {"stage": settings.zero, "reduce_bucket_size": 25_000_000},
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU Adam needs a compiler on each node
        "zero_allow_untested_optimizer": True,
        # With no module listed as safe, every gradient is reduced in fp32.
        "torch_autocast": {"enabled": hardware.bf16, "dtype": "bfloat16", "lower_precision_safe_modules": []},
    }
    if settings.offload:
        config["zero_optimization"]["offload_optimizer"] = {
            "device": "cpu",
            "pin_memory": hardware.device.type == "cuda",
        }
    model.to(hardware.device)
    optimizer = _optimizer(model, lr_scale, settings)
    # Without ZeRO, DeepSpeed's own gradient clipping would make the host wait for the device.
    if settings.max_grad_norm and not settings.zero:
        optimizer.register_step_pre_hook(partial(_clip, list(model.parameters()), settings.max_grad_norm))
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    try:
        yield engine
    finally:
        engine.destroy()  # otherwise ZeRO's hooks keep the model in memory until the process ends


def gather_model(engine: Engine, build: Callable[[], nn.Module]) -> nn.Module:
    """Return the model with all of its weights, so that a worker can run it alone. Every worker calls this.

    Under ZeRO 3 this is a new copy, gathered from the shards. Otherwise it is the engine's own module.
    """
    if not engine.zero_optimization_partition_weights():
        return engine.module
    gc.collect()  # a reference cycle may still hold the previous copy
    gathered = build().to(engine.device)
    sharded = engine.module.state_dict(keep_vars=True)
    for name, tensor in gathered.state_dict().items():
        with deepspeed.zero.GatheredParameters(sharded[name], enabled=isinstance(sharded[name], nn.Parameter)):
            tensor.copy_(sharded[name].detach())
    return gathered


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Return the learning rate at a step, counted from 0. It depends on the step alone, so it has no state to save."""
    if step < settings.warmup_steps:
        progress = (step + 1) / settings.warmup_steps
        return settings.lr * (settings.warmup_from + (1 - settings.warmup_from) * progress)
    if settings.schedule == "steps":
        return settings.lr * 0.1 ** sum(step >= drop for drop in settings.drop_at)
    progress = (step - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return settings.lr * (1 + math.cos(math.pi * progress)) / 2


def set_learning_rate(engine: Engine, rate: float) -> None:
    """Set each parameter group's learning rate to `rate` times the group's own scale."""
    for group in engine.optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]


def _optimizer(model: nn.Module, lr_scale: Callable[[str], float], settings: TrainSettings) -> torch.optim.Optimizer:
    """Build the optimiser, with one parameter group for each pair of learning-rate scale and weight decay."""
    by_options: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            by_options[lr_scale(name), settings.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    groups = [
        {"params": group, "lr_scale": scale, "weight_decay": decay} for (scale, decay), group in by_options.items()
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, settings.lr, momentum=0.9, nesterov=True, fused=True)
    return torch.optim.AdamW(groups, settings.lr, fused=True)


def _clip(parameters: list[nn.Parameter], norm: float, *step: Any) -> None:
    nn.utils.clip_grad_norm_(parameters, norm, foreach=True)
