"""DeepSpeed, set up from the training settings."""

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
    """The process group must exist already."""
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU, DeepSpeed would first compile a shared-memory operator, which needs a compiler and 40 s.
    # Left to fill this table, it would also spend a second on operators that we never use.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    # It would clone the process group, and the clone would give up on a worker after 10 minutes, whatever ours does.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": sampler.micro_batch,
        "gradient_accumulation_steps": sampler.passes,
        "gradient_clipping": settings.max_grad_norm if settings.zero else 0,  # DeepSpeed's own default is 1.0
        "timers": {"throughput": {"enabled": False}},  # it would make the host wait for the device
        "zero_optimization": {"stage": settings.zero, "reduce_bucket_size": 25_000_000},
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own would need a compiler on each node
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
    if settings.max_grad_norm and not settings.zero:  # so would DeepSpeed's clipping of whole gradients
        optimizer.register_step_pre_hook(partial(_clip, list(model.parameters()), settings.max_grad_norm))
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    try:
        yield engine
    finally:
        engine.destroy()  # or ZeRO's hooks would keep the model's memory for as long as the process lasts


def whole_model(engine: Engine, build: Callable[[], nn.Module]) -> nn.Module:
    """The model with all of its weights, for each worker to run by itself. Every worker calls this."""
    if not engine.zero_optimization_partition_weights():
        return engine.module
    gc.collect()  # the last such copy may be held by a cycle
    whole = build().to(engine.device)
    ours = engine.module.state_dict(keep_vars=True)
    for name, tensor in whole.state_dict().items():
        with deepspeed.zero.GatheredParameters(ours[name], enabled=isinstance(ours[name], nn.Parameter)):
            tensor.copy_(ours[name].detach())
    return whole


def set_learning_rate(engine: Engine, rate: float) -> None:
    for group in engine.optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]


def _clip(parameters: list[nn.Parameter], norm: float, *step: Any) -> None:
    nn.utils.clip_grad_norm_(parameters, norm, foreach=True)


def _optimizer(model: nn.Module, lr_scale: Callable[[str], float], settings: TrainSettings) -> torch.optim.Optimizer:
    alike: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            alike[lr_scale(name), settings.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    groups = [{"params": group, "lr_scale": scale, "weight_decay": decay} for (scale, decay), group in alike.items()]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, settings.lr, momentum=0.9, nesterov=True, fused=True)
    return torch.optim.AdamW(groups, settings.lr, fused=True)


# JOINED: The learning rate, as a function of the step alone, so that there is no state to save.


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Steps count from 0."""
    if step < settings.warmup_steps:
        risen = (step + 1) / settings.warmup_steps
        return settings.lr * (settings.warmup_from + (1 - settings.warmup_from) * risen)
    if settings.schedule == "steps":
        return settings.lr * 0.1 ** sum(step >= drop for drop in settings.drop_at)
    done = (step - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return settings.lr * (1 + math.cos(math.pi * done)) / 2
