"""Sharing a cluster's GPUs, or its cores, among trainings and models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from actorlab.core.errors import UserError
from actorlab.training.settings import TrainSettings

CORES_PER_MODEL = 8  # past this, one model gains little from more threads


class Share(NamedTuple):
    workers: int
    gpu: bool  # one for each worker
    cores: int  # for each worker

    def __str__(self) -> str:
        return f"{self.workers} x " + ("GPU" if self.gpu else f"{self.cores} cores")


def fits(share: Share, nodes: Iterable[Mapping[str, float]]) -> bool:
    """If they had nothing else to do."""
    needs = {name: amount for name, amount in {"CPU": share.cores, "GPU": share.gpu}.items() if amount}
    return sum(min(node.get(name, 0) // amount for name, amount in needs.items()) for node in nodes) >= share.workers


def share_out(nodes: Sequence[Mapping[str, float]], trainings: Sequence[TrainSettings]) -> tuple[int, list[Share]]:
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
    return at_once, [Share(count, bool(gpus), cores) for count in workers]


def model_places(nodes: Sequence[Mapping[str, float]]) -> list[Share]:
    """One for each copy of a model that runs, and does not train."""
    if any(node.get("GPU") for node in nodes):
        return [
            Share(1, True, int(node.get("CPU", 0) // node["GPU"]))
            for node in nodes
            for _ in range(int(node.get("GPU", 0)))
        ]
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU")]
    cores = max(1, min(CORES_PER_MODEL, min(sizes) // 2))
    return [Share(1, False, cores)] * sum(size // cores for size in sizes)
