"""A group of training workers that Ray Train starts. This module is imported late, as Ray Train is slow to import."""

from collections.abc import Callable
from typing import Any

import ray.train
from ray.train.torch import TorchConfig

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.runtime.ray.internals import file_rendezvous, interruptible_trainer
from actorlab.runtime.ray.resources import Resources
from actorlab.runtime.retry import MAX_OUTAGE_SECONDS

# How long workers wait for each other. One of them may be waiting for S3; Ray itself notices one that has died.
COLLECTIVE_SECONDS = 2 * MAX_OUTAGE_SECONDS
OUT_OF_MEMORY = MemoryError, ray.exceptions.OutOfMemoryError


def run_worker_group(
    function: Callable[[dict[str, Any]], Any], config: dict[str, Any], resources: Resources, private: bool
) -> Any:
    """Call `function(config)` on every worker of a new process group, and return the first worker's result.

    A lost worker raises a `RayError`, as it does in a plain task. A private cluster opens no port to other hosts.
    """
    with scratch_folder() as ray_files:
        backend = "nccl" if resources.gpu else "gloo"
        if private:
            torch_config = file_rendezvous(backend, (ray_files / "rendezvous").as_uri(), COLLECTIVE_SECONDS)
        else:
            torch_config = TorchConfig(backend, timeout_s=COLLECTIVE_SECONDS)
        trainer = interruptible_trainer(
            function,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(
                num_workers=resources.workers, use_gpu=resources.gpu, resources_per_worker={"CPU": resources.cores}
            ),
            torch_config=torch_config,
            # A fresh folder and name, or Ray would resume whichever run last had them.
            run_config=ray.train.RunConfig(name=f"actorlab-{ray_files.name}", storage_path=str(ray_files)),
        )
        try:
            return trainer.fit().return_value
        except ray.train.TrainingFailedError as error:
            for failure in getattr(error, "worker_failures", {}).values():
                if isinstance(failure, UserError):
                    raise UserError(str(failure)) from None
                # Ray's monitor kills a worker that fills its node's memory.
                if isinstance(getattr(failure, "health_check_failure", failure), OUT_OF_MEMORY):
                    raise MemoryError(str(failure)) from None
            raise ray.exceptions.RayError(str(error)) from error
