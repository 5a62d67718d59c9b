"""Several workers, or one on a named cluster, started by Ray Train."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray.train
from ray.train.torch import TorchTrainer

from actorlab.components.errors import UserError
from actorlab.components.platform.placement import Share
from actorlab.components.platform.rendezvous import FileRendezvous


class _Trainer(TorchTrainer):
    def _register_sigint_handler(self, controller: object) -> None:
        """Ray's handler exits with 0, which DVC would record as a success, and it outlives the cluster."""


def run_group(work: Callable[[dict[str, Any]], Any], config: dict[str, Any], share: Share, private: bool) -> Any:
    """What the first worker returns. A lost worker raises a `RayError`, as it does in a plain task."""
    with tempfile.TemporaryDirectory() as ray_files:
        by_file = FileRendezvous("nccl" if share.gpu else "gloo", Path(ray_files, "rendezvous").as_uri())
        trainer = _Trainer(
            work,
            train_loop_config=config,
            scaling_config=ray.train.ScalingConfig(
                num_workers=share.workers, use_gpu=share.gpu, resources_per_worker={"CPU": share.cores}
            ),
            torch_config=by_file if private else None,
            # A fresh place and name, or Ray would resume whichever run last had them.
            run_config=ray.train.RunConfig(name=f"actorlab-{Path(ray_files).name}", storage_path=ray_files),
        )
        try:
            return trainer.fit().return_value  # type: ignore[attr-defined]
        except ray.train.TrainingFailedError as error:
            for failure in getattr(error, "worker_failures", {}).values():
                if isinstance(failure, UserError):
                    raise UserError(str(failure)) from None
            raise ray.exceptions.RayError(str(error)) from error
