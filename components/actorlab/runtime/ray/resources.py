"""Sharing a cluster's GPUs, or its cores, among trainings and models."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from actorlab.core.errors import UserError
from actorlab.runtime.environment import positive_env_number
from actorlab.runtime.ray.cluster import alive_nodes
from actorlab.runtime.watchdog import watchdog
from actorlab.training.settings import TrainSettings

CORES_PER_MODEL = 8  # past this, one model gains little from more threads


class Resources(NamedTuple):
    workers: int
    gpu: bool  # one for each worker
    cores: int  # for each worker

    def __str__(self) -> str:
        return f"{self.workers} x " + ("GPU" if self.gpu else f"{self.cores} cores")


def fits(share: Resources, nodes: Iterable[Mapping[str, float]]) -> bool:
    """If they had nothing else to do."""
    needs = {name: amount for name, amount in {"CPU": share.cores, "GPU": share.gpu}.items() if amount}
    return sum(min(node.get(name, 0) // amount for name, amount in needs.items()) for node in nodes) >= share.workers


def allocate_trainings(
    nodes: Sequence[Mapping[str, float]], trainings: Sequence[TrainSettings]
) -> tuple[int, list[Resources]]:
    """How many of the trainings run at once, and what each gets. `nodes` has each machine's resources."""
    gpus, sizes = int(sum(node.get("GPU", 0) for node in nodes)), [int(node.get("CPU", 0)) for node in nodes]
    room = gpus or sum(sizes)
    workers = [one.workers or min(max(gpus // len(trainings), 1), one.batch) for one in trainings]
    if max(workers) > room:
        raise UserError(f"`workers` is {max(workers)}, but the cluster has {room} {'GPUs' if gpus else 'cores'}.")
    at_once = min(len(trainings), room // max(workers))
    if gpus:
        cores = int(min(node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")))
    else:
        cores = max(n for n in range(1, max(sizes) + 1) if sum(size // n for size in sizes) >= at_once * max(workers))
    return at_once, [Resources(count, bool(gpus), cores) for count in workers]


def allocate_replicas(nodes: Sequence[Mapping[str, float]]) -> list[Resources]:
    """One for each copy of a model that runs, and does not train."""
    if any(node.get("GPU") for node in nodes):
        return [
            Resources(1, True, int(node.get("CPU", 0) // node["GPU"]))
            for node in nodes
            for _ in range(int(node.get("GPU", 0)))
        ]
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU")]
    cores = max(1, min(CORES_PER_MODEL, min(sizes) // 2))
    return [Resources(1, False, cores)] * sum(size // cores for size in sizes)


# JOINED: What the cluster can give, now or once its autoscaler has grown it.

WAIT, AUTOSCALE = "ACTORLAB_WAIT_MINUTES", "ACTORLAB_AUTOSCALE"
AUTOSCALE_EXAMPLE = "nodes=8,gpus=1,cores=10"
POLL_SECONDS = 2

log = logging.getLogger(__name__)


def node_resources() -> list[dict[str, float]]:
    """What each node has, such as CPU and GPU, with the cluster at its largest."""
    nodes = autoscaled_nodes() or list(alive_nodes().values())
    if not any(node.get("CPU") for node in nodes):
        raise UserError(
            "No node of the cluster has cores for Ray. Add a worker node or, if an autoscaler will, "
            f"say what it may add, as in {AUTOSCALE}={AUTOSCALE_EXAMPLE}."
        )
    return nodes


def autoscaled_nodes() -> list[dict[str, float]]:
    """Ray's autoscaler does not tell jobs how far it may go, so the environment does."""
    if not (told := os.environ.get(AUTOSCALE)):
        return []
    if not (match := re.fullmatch(r"nodes=([1-9]\d{0,3}),gpus=(\d+),cores=([1-9]\d*)", told.replace(" ", "").lower())):
        raise UserError(f"Write {AUTOSCALE} as {AUTOSCALE_EXAMPLE}, with each node's GPUs and cores, not as {told!r}.")
    count, gpus, cores = map(int, match.groups())
    return [{"GPU": gpus, "CPU": cores}] * count


@contextmanager
def require_resources(share: Resources) -> Iterator[None]:
    """Ends the flow when no nodes for this share have been alive for too long. Busy ones are waited for."""
    minutes, missed_since = positive_env_number(WAIT, 30), None

    def check() -> None:
        nonlocal missed_since
        if fits(share, alive_nodes().values()):
            missed_since = None
        elif missed_since is None:
            missed_since = time.monotonic()
            log.warning("Waiting up to %g minutes for the cluster to have %s.", minutes, share)
        elif time.monotonic() > missed_since + 60 * minutes:
            raise UserError(
                f"For {minutes:g} minutes, the cluster has not had {share}. Add nodes, ask for fewer `workers` "
                f"or raise {WAIT}. Then the same command goes on from what is finished."
            )

    with watchdog(check, POLL_SECONDS):
        yield
