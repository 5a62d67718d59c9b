"""Several workers, or one on a named cluster, started by Ray Train."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch import config as ray_torch

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.runtime.ray.resources import Resources
from actorlab.runtime.retry import MAX_OUTAGE_SECONDS

# How long workers wait for each other. One of them may be waiting for S3; Ray itself notices one that has died.
COLLECTIVE_SECONDS = 2 * MAX_OUTAGE_SECONDS
OUT_OF_MEMORY = MemoryError, ray.exceptions.OutOfMemoryError


class _Trainer(TorchTrainer):
    def _register_sigint_handler(self, controller: object) -> None:
        """Ray's handler exits with 0, which DVC would record as a success, and it outlives the cluster."""


def run_worker_group(
    work: Callable[[dict[str, Any]], Any], config: dict[str, Any], share: Resources, private: bool
) -> Any:
    """What the first worker returns. A lost worker raises a `RayError`, as it does in a plain task."""
    with scratch_folder() as ray_files:
        backend, rendezvous = "nccl" if share.gpu else "gloo", (ray_files / "rendezvous").as_uri()
        by_file = FileRendezvous(backend, rendezvous, COLLECTIVE_SECONDS)
        trainer = _Trainer(
            work,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(
                num_workers=share.workers, use_gpu=share.gpu, resources_per_worker={"CPU": share.cores}
            ),
            torch_config=by_file if private else TorchConfig(backend, timeout_s=COLLECTIVE_SECONDS),
            # A fresh place and name, or Ray would resume whichever run last had them.
            run_config=ray.train.RunConfig(name=f"actorlab-{ray_files.name}", storage_path=str(ray_files)),
        )
        try:
            return trainer.fit().return_value  # type: ignore[attr-defined]
        except ray.train.TrainingFailedError as error:
            for failure in getattr(error, "worker_failures", {}).values():
                if isinstance(failure, UserError):
                    raise UserError(str(failure)) from None
                # Ray's monitor kills a worker that fills its node's memory.
                if isinstance(getattr(failure, "health_check_failure", failure), OUT_OF_MEMORY):
                    raise MemoryError(str(failure)) from None
            raise ray.exceptions.RayError(str(error)) from error


# JOINED: How the workers of a private cluster find each other: by a file, as torch's port is open to any host.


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
