"""Running one function over many jobs, on every GPU or core of the cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import torch
from ray.util import ActorPool

from actorlab.components.errors import UserError
from actorlab.components.platform.cluster import node_resources, ray_cluster

CORES_PER_WORKER = 8  # past this, one model gains little from more threads


def spread_on_cluster(work: Callable[..., int], jobs: Sequence[object]) -> Iterator[int]:
    """`work` goes to each worker once, so it can keep a model between jobs. Results come in any order."""
    with ray_cluster(gpus=torch.cuda.is_available()):
        nodes = node_resources()
        if any(node.get("GPU") for node in nodes):
            shares = [(1, node.get("CPU", 0) // node["GPU"]) for node in nodes for _ in range(int(node.get("GPU", 0)))]
        else:
            sizes = [int(node["CPU"]) for node in nodes if node.get("CPU")]
            cores = max(1, min(CORES_PER_WORKER, min(sizes) // 2))
            shares = [(0, cores)] * sum(size // cores for size in sizes)
        shared, remote = ray.put(work), ray.remote(_Worker)
        pool = ActorPool(
            [
                remote.options(num_gpus=gpus, num_cpus=cores).remote(shared, int(cores))
                for gpus, cores in shares[: len(jobs)]
            ]
        )
        try:
            yield from pool.map_unordered(lambda worker, job: worker.run.remote(job), list(jobs))
        except UserError as error:
            raise UserError(str(getattr(error, "cause", error))) from None


class _Worker:
    def __init__(self, work: Callable[..., int], cores: int) -> None:
        torch.set_num_threads(max(1, cores))
        self._work = work

    def run(self, job: Any) -> int:
        return self._work(job)
