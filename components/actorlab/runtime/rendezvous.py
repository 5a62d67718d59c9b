"""How the workers of a private cluster find each other: by a file, as torch's port is open to any host."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch import config as ray_torch


@dataclass
class FileRendezvous(ray_torch.TorchConfig):
    """`init_method` is a file:// address."""

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(ray_torch._TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(ray_torch._set_torch_distributed_env_vars)
        size, backend, address = len(worker_group), backend_config.backend, backend_config.init_method
        join, seconds = ray_torch._setup_torch_process_group, backend_config.timeout_s
        joins = [worker_group.execute_single_async(n, join, backend, n, size, address, seconds) for n in range(size)]
        ray.get(joins)
