"""Running one function over many jobs, on every GPU or core of the cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import torch
from ray.util import ActorPool

from actorlab.components.errors import UserError
from actorlab.components.platform.cluster import node_resources, ray_cluster
from actorlab.components.platform.placement import model_places


def spread_on_cluster(work: Callable[..., int], jobs: Sequence[object]) -> Iterator[int]:
    """`work` goes to each worker once, so it can keep a model between jobs. Results come in any order."""
    with ray_cluster(gpus=torch.cuda.is_available()):
        shares = model_places(node_resources())
        shared, remote = ray.put(work), ray.remote(_Worker)
        pool = ActorPool(
            [remote.options(num_gpus=gpus, num_cpus=cores).remote(shared, cores) for gpus, cores in shares[: len(jobs)]]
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
