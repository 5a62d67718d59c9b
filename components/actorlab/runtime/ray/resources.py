"""What the cluster has, now or once its autoscaler has grown it, and how trainings and models divide it."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from actorlab.core.errors import UserError
from actorlab.runtime.environment import positive_env_number
from actorlab.runtime.ray.cluster import alive_nodes
from actorlab.runtime.watchdog import watchdog
from actorlab.training.settings import TrainSettings

CORES_PER_MODEL = 8  # past this, one model gains little from more threads
WAIT, AUTOSCALE = "ACTORLAB_WAIT_MINUTES", "ACTORLAB_AUTOSCALE"
AUTOSCALE_EXAMPLE = "nodes=8,gpus=1,cores=10"
POLL_SECONDS = 2

log = logging.getLogger(__name__)


class Resources(NamedTuple):
    """The workers of one training or one copy of a model, and what each of them reserves."""

    workers: int
    gpu: bool  # one for each worker
    cores: int  # for each worker

    def __str__(self) -> str:
        return f"{self.workers} x " + ("GPU" if self.gpu else f"{self.cores} cores")

    def actor_options(self) -> dict[str, Any]:
        """Return Ray's options for an actor that is one of the workers."""
        return {"num_cpus": self.cores, "num_gpus": int(self.gpu)}

    def task_options(self) -> dict[str, Any]:
        """Return the same for a task. On a GPU its process then ends, as nothing else frees all that CUDA holds."""
        return self.actor_options() | {"max_calls": int(self.gpu)}


def fits(resources: Resources, nodes: Iterable[Mapping[str, float]]) -> bool:
    """Say whether the nodes could hold all of the workers, if they had nothing else to do."""
    needs = {name: amount for name, amount in {"CPU": resources.cores, "GPU": resources.gpu}.items() if amount}
    capacity = sum(min(node.get(name, 0) // amount for name, amount in needs.items()) for node in nodes)
    return capacity >= resources.workers


def allocate_trainings(
    nodes: Sequence[Mapping[str, float]], trainings: Sequence[TrainSettings]
) -> tuple[int, list[Resources]]:
    """Return how many of the trainings run at once, and what each gets. `nodes` has each machine's resources."""
    gpus, sizes = int(sum(node.get("GPU", 0) for node in nodes)), [int(node.get("CPU", 0)) for node in nodes]
    capacity = gpus or sum(sizes)
    workers = [one.workers or min(max(gpus // len(trainings), 1), one.batch) for one in trainings]
    if max(workers) > capacity:
        raise UserError(f"`workers` is {max(workers)}, but the cluster has {capacity} {'GPUs' if gpus else 'cores'}.")
    at_once = min(len(trainings), capacity // max(workers))
    if gpus:
        cores = int(min(node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")))
    else:
        cores = max(n for n in range(1, max(sizes) + 1) if sum(size // n for size in sizes) >= at_once * max(workers))
    return at_once, [Resources(count, bool(gpus), cores) for count in workers]


def allocate_replicas(nodes: Sequence[Mapping[str, float]]) -> list[Resources]:
    """Divide the nodes among copies of a model that only predicts: one for each GPU, or for every few cores."""
    if any(node.get("GPU") for node in nodes):
        return [
            Resources(1, True, int(node.get("CPU", 0) // node["GPU"]))
            for node in nodes
            for _ in range(int(node.get("GPU", 0)))
        ]
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU")]
    cores = max(1, min(CORES_PER_MODEL, min(sizes) // 2))
    return [Resources(1, False, cores)] * sum(size // cores for size in sizes)


def node_resources() -> list[dict[str, float]]:
    """Return each node's resources, such as CPU and GPU, with the cluster at its largest."""
    nodes = autoscaled_nodes() or list(alive_nodes().values())
    if not any(node.get("CPU") for node in nodes):
        raise UserError(
            "No node of the cluster has cores for Ray. Add a worker node or, if an autoscaler will, "
            f"say what it may add, as in {AUTOSCALE}={AUTOSCALE_EXAMPLE}."
        )
    return nodes


def autoscaled_nodes() -> list[dict[str, float]]:
    """Read the nodes that an autoscaler may add from the environment, as Ray does not tell jobs its limits."""
    if not (value := os.environ.get(AUTOSCALE)):
        return []
    if not (match := re.fullmatch(r"nodes=([1-9]\d{0,3}),gpus=(\d+),cores=([1-9]\d*)", value.replace(" ", "").lower())):
        raise UserError(f"Write {AUTOSCALE} as {AUTOSCALE_EXAMPLE}, with each node's GPUs and cores, not as {value!r}.")
    count, gpus, cores = map(int, match.groups())
    return [{"GPU": gpus, "CPU": cores}] * count


@contextmanager
def require_resources(resources: Resources) -> Iterator[None]:
    """Raise a `UserError` in the block if nodes for these workers are missing for too long. Busy nodes count."""
    minutes, missing_since = positive_env_number(WAIT, 30), None

    def check() -> None:
        nonlocal missing_since
        if fits(resources, alive_nodes().values()):
            missing_since = None
        elif missing_since is None:
            missing_since = time.monotonic()
            log.warning("Waiting up to %g minutes for the cluster to have %s.", minutes, resources)
        elif time.monotonic() > missing_since + 60 * minutes:
            raise UserError(
                f"For {minutes:g} minutes, the cluster has not had {resources}. Add nodes, ask for fewer `workers` "
                f"or raise {WAIT}. The same command then resumes from the work that is finished."
            )

    with watchdog(check, POLL_SECONDS):
        yield
